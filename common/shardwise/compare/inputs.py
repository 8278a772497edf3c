"""The data and the initial weights that a run had, by their contents."""

import json
from typing import Any, NamedTuple

from shardwise.run.folder import RunFolder
from shardwise.utils.fingerprint import fingerprint


class Input(NamedTuple):
    fingerprint: str
    method: str = ""
    """Fingerprints by different methods may differ for the same contents."""

    def differs_from(self, other: "Input") -> bool:
        return self.method == other.method and self.fingerprint != other.fingerprint


def read_inputs(folder: RunFolder, about: dict[str, Any]) -> dict[str, Input]:
    """Return `data`, or else all that the recipe gave as `identity`, and each option that named weights."""
    identity = {key: value for key, value in _mapping(about, "identity").items() if key != "steps_per_epoch"}
    inputs = {}
    if "data" in identity:
        inputs["data"] = Input(str(identity["data"]), _method(folder, about))
    elif identity:
        inputs["identity"] = Input(fingerprint([json.dumps(identity, sort_keys=True)]))
    weights = _mapping(about, "initial_weights")
    return inputs | {key: Input(str(found)) for key in weights if (found := _mapping(weights, key).get("contents"))}


def differences(ours: dict[str, Input], theirs: dict[str, Input]) -> list[str]:
    """Say what differs between two runs' inputs, and what cannot be compared."""
    words = []
    for key, one in ours.items():
        if key in theirs and one.fingerprint != theirs[key].fingerprint:
            what = {"data": "the data", "identity": "the identities"}.get(key, "the initial weights")
            words.append(f"{what} differ" if one.differs_from(theirs[key]) else f"{what} cannot be compared")
    return list(dict.fromkeys(words))


def _method(folder: RunFolder, about: dict[str, Any]) -> str:
    """Format 1 sampled weather files, and took streamed images by name and size. Only the log tells of streaming."""
    if about.get("format") != 1 or not _mapping(_mapping(about, "config"), "data").get("path"):
        return ""
    streamed = "image_format" in about and (not folder.log.is_file() or b"streamed (" in folder.log.read_bytes())
    return "format 1" if streamed or "task" in about else ""


def _mapping(values: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := values.get(key), dict) else {}
