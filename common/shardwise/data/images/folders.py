"""Folders of class folders: under train/, val/ and test/, or directly."""

import os
from pathlib import Path

import numpy as np

from shardwise.data.images.pixels import is_image
from shardwise.data.images.source import SPLIT_BY_NAME, Contents, Files, Part, Source, Split, unseen_class
from shardwise.data.listing import prefix, subfolders, walk
from shardwise.errors import ShardwiseError


def folder_source(root: Path, images: list[str]) -> Source:
    """`images` are all those under `root`."""
    folders = _split_folders(root)
    found = {split: _by_class(folder, images) for split, folder in folders.items()}
    numbers = {name: number for number, name in enumerate(found["train"])}
    parts, used = {}, []
    for split, by_class in found.items():
        if unseen := [name for name in by_class if name not in numbers]:
            raise unseen_class(folders[split], unseen[0], folders["train"])
        files = [file for files in by_class.values() for file in files]
        labels = np.repeat(np.array([numbers[name] for name in by_class], np.int64), [*map(len, by_class.values())])
        parts[split] = Part(Files(files), labels, folders[split])
        used += files
    contents = Contents(list(numbers), parts)
    return Source(used, lambda: contents, can_stream=True)


def _split_folders(root: Path) -> dict[Split, Path]:
    inside = subfolders(root)
    if len(inside) == 1 and inside[0].name.lower() not in SPLIT_BY_NAME and subfolders(inside[0]):
        return _split_folders(inside[0])  # an unpacked archive's own folder
    named = [(split, folder) for folder in inside if (split := SPLIT_BY_NAME.get(folder.name.lower()))]
    folders = dict(named)
    if not named:
        return {"train": root}
    if len(named) == 1 and len(inside) > 1:
        only = named[0][1]
        if not subfolders(only):  # a "train" beside "truck" is a class
            return {"train": root}
        if others := [folder for folder in inside if folder != only and any(map(is_image, walk(folder)))]:
            raise ShardwiseError(
                f"data.path {root} has {only.name}/ beside {others[0].name}/. If they are splits, name them train/, "
                "val/ or test/; if they are classes, move them all into a new folder named train/."
            )
    if "train" not in folders:
        raise ShardwiseError(f"data.path {root} has {named[0][1].name}/ but no train/.")
    for split, folder in named:
        if folder != folders[split]:
            raise ShardwiseError(f"data.path {root} has both {folder.name}/ and {folders[split].name}/: keep one.")
    return folders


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
