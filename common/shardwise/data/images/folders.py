"""Read images that lie in a folder for each class, either directly or under train/, val/ and test/."""

import os
from pathlib import Path

import numpy as np

from shardwise.data.images.source import Contents, Files, Source, SplitData, class_key, unseen_class
from shardwise.data.listing import prefix, subfolders
from shardwise.data.splits import USUAL_NAMES, Split, by_split, other_words, split_of
from shardwise.errors import ShardwiseError

ADVICE = (
    "If they are splits, name them train/, val/ or test/; if they are classes, move them all into a new folder named "
    "train/."
)


def folder_source(root: Path, images: list[str]) -> Source:
    """Return the source for a folder of class folders. `images` are all the image files under `root`."""
    folders = {split: _unwrapped(folder) for split, folder in _split_folders(root, images).items()}
    found = {split: _by_class(folder, images) for split, folder in folders.items()}
    classes: dict[str, str] = {}
    for name in found["train"]:
        classes.setdefault(class_key(name), name)
    numbers = {key: number for number, key in enumerate(classes)}
    parts, used = {}, []
    for split, by_class in found.items():
        if unseen := [name for name in by_class if class_key(name) not in numbers]:
            raise unseen_class(folders[split], unseen[0], folders["train"])
        files = [file for files in by_class.values() for file in files]
        own = np.array([numbers[class_key(name)] for name in by_class], np.int64)
        parts[split] = SplitData(Files(files), np.repeat(own, [*map(len, by_class.values())]), folders[split])
        used += files
    contents = Contents(list(classes.values()), parts)
    return Source(used, lambda: contents, can_stream=True)


def _split_folders(root: Path, images: list[str]) -> dict[Split, Path]:
    inside = subfolders(root)
    if len(inside) == 1 and not _is_usual(inside[0].name) and subfolders(inside[0]):
        return _split_folders(inside[0], images)  # an unpacked archive's own folder
    held = _inner_folders(root, images)
    names = {folder: folder.name for folder in inside if _is_split(folder.name, held)}
    named = by_split(names, _is_usual)
    is_flat = not any(held.get(name) for name in names.values())
    if not named or (len(named) == 1 and is_flat and len(inside) > 1):  # a "train" beside "truck" is a class
        _refuse_unnamed_splits(root, held)
        return {"train": root}
    if not is_flat:  # such as test1/, with images that have no labels
        named = by_split({path: name for path, name in names.items() if held.get(name) or _is_usual(name)}, _is_usual)
    for first, *others in named.values():
        if others:
            raise ShardwiseError(f"data.path {root} has both {first.name}/ and {others[0].name}/: keep one.")
    folders = {split: paths[0] for split, paths in named.items()}
    only = next(iter(folders.values())).name
    if len(folders) == 1 and (beside := [name for name in held if name != only]):
        raise ShardwiseError(f"data.path {root} has {only}/ beside {beside[0]}/. {ADVICE}")
    if "train" not in folders:
        raise ShardwiseError(f"data.path {root} has {only}/ but no train/. {ADVICE}")
    return folders


def _is_usual(name: str) -> bool:
    return name.lower() in USUAL_NAMES


def _inner_folders(root: Path, images: list[str]) -> dict[str, set[str]]:
    """Map each folder in `root` to its subfolders that hold images, looking through a doubled train/train/."""
    held: dict[str, set[str]] = {}
    start = prefix(root)
    for folder in dict.fromkeys(image.rpartition(os.sep)[0] for image in images):
        if folder and folder.startswith(start):
            name, *inner = folder[len(start) :].split(os.sep)  # noqa: PTH206 (a Path costs more)
            held.setdefault(name, set()).update(map(class_key, inner[1:2] if inner[:1] == [name] else inner[:1]))
    return held


def _is_split(name: str, held: dict[str, set[str]]) -> bool:
    """Return whether a folder is a split. Names like seg_train and test_tube need a matching split beside them."""
    if not (split := split_of(name)):
        return False
    if not (words := other_words(name)):
        return name in held or _is_usual(name)
    inner = held.get(name, set())
    return bool(inner) and any(
        split_of(other) not in (None, split) and (other_words(other) == words or _are_alike(inner, held[other]))
        for other in held
    )


def _are_alike(one: set[str], other: set[str]) -> bool:
    """Return whether two folders seem to hold the same classes."""
    fewer, more = sorted((len(one), len(other)))
    return more > 1 and 2 * len(one & other) > fewer


def _refuse_unnamed_splits(root: Path, held: dict[str, set[str]]) -> None:
    fullest = max(held, key=lambda name: len(held[name]), default="")
    for name in held:
        if name != fullest and _are_alike(held[name], held[fullest]):
            shared = min(held[name] & held[fullest])
            raise ShardwiseError(
                f"In data.path {root}, {fullest}/ and {name}/ hold the same folders, such as {shared}/. {ADVICE}"
            )


def _unwrapped(folder: Path) -> Path:
    """Step into train/train/, which unpacking train.zip leaves."""
    inner = folder / folder.name
    return inner if subfolders(folder) == [inner] and subfolders(inner) else folder


def _by_class(folder: Path, images: list[str]) -> dict[str, list[str]]:
    by_class: dict[str, list[str]] = {inner.name: [] for inner in subfolders(folder)}
    start = prefix(folder)
    for image in images:
        if image.startswith(start):
            name, _, rest = image[len(start) :].partition(os.sep)
            if not rest:
                raise ShardwiseError(f"{image} has no class: put each image in a folder named after its class.")
            by_class[name].append(image)
    if empty := [name for name, files in by_class.items() if not files]:
        raise ShardwiseError(f"{folder / empty[0]} holds no images. Every folder beside it is a class: remove it.")
    return by_class
