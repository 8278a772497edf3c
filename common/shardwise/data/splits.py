"""Tell from its name which split a file or folder holds. Image folders, Parquet files and text share this rule."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
USUAL_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
_NAMES: dict[str, Split] = {**USUAL_NAMES, "eval": "validation", "evaluation": "validation", "holdout": "test"}
_FILLER = re.compile(r"(sets?|data|dataset|split|images?|imgs?|files|dir|folder)$")


def usual_split(name: str) -> Split | None:
    """Return the split whose usual name is a whole word of `name`, as in wiki.train.tokens or train/0.parquet."""
    words = re.split(r"[-_. /]", name.lower())
    return next((USUAL_NAMES[word] for word in reversed(words) if word in USUAL_NAMES), None)


def split_of(name: str) -> Split | None:
    """Return the split that `name` refers to in any spelling, such as TrainSet, train2, valdata or holdout."""
    return usual_split(name) or next((_NAMES[word] for word in reversed(_words(name)) if word in _NAMES), None)


def other_words(name: str) -> list[str]:
    """Return the words of `name` besides the split's: none for val_set2, and "tube" for test_tube."""
    return [word for word in _words(name) if word not in _NAMES]


def by_split(names: Mapping[Path, str], is_usual: Callable[[str], object] = usual_split) -> dict[Split, list[Path]]:
    """Group paths by the split in their names. A usual name wins: train2 is left out if there is a train."""
    found: dict[Split, list[Path]] = {}
    for path, name in names.items():
        if split := split_of(name):
            found.setdefault(split, []).append(path)
    return {split: [path for path in paths if is_usual(names[path])] or paths for split, paths in found.items()}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"h[oe]ld[-_ ]?out", "holdout", spaced))
    return [stem for word in words if (stem := _FILLER.sub("", word))]
