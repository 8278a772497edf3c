"""A recipe's options, from YAML files and flags and back to flags, without importing the recipe."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import ShardwiseError
from shardwise.options.parsing import NOT_UTF8, load_yaml


def user_path(text: object) -> Path:
    if not isinstance(text, str) or not text or "\0" in text:
        raise ShardwiseError(f"{text!r} is not a path.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown ~user)


def existing_file(path: Path, what: str) -> Path:
    if not path.is_file():
        raise ShardwiseError(f"The {what} {path} {'is not a file' if path.exists() else 'does not exist'}.")
    return path


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    """As recipes read their configs: 1e-3 is a number, and a repeated key is an error."""
    existing_file(path, what)
    try:
        text = path.read_text(encoding="utf-8-sig") + "\n"
        values = load_yaml(text, set())
        if not isinstance(values, dict):
            raise ShardwiseError("It must hold lines of the form `key: value`.")
    except UnicodeDecodeError as error:
        raise ShardwiseError(f"{path}: {NOT_UTF8}") from error
    except (ShardwiseError, yaml.YAMLError) as error:
        raise ShardwiseError(f"{path}: {' '.join(str(error).split())}") from error
    return values


def dotted(values: Mapping[Any, Any]) -> dict[str, Any]:
    """`model: {rank: 1}` as `model.rank`. A mapping within a section is one value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and "." not in str(key)
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {str(key): value}
    return flat


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return str(user_path(value)) if value.startswith("~") else value
    return json.dumps(value, default=str, ensure_ascii=False)


def as_flags(pairs: Sequence[tuple[str, Any]]) -> list[str]:
    words = []
    for key, value in pairs:
        text = as_text(value)
        words += [f"--{key}={text}"] if text[:1] in ("", "-") else [f"--{key}", text]
    return words


def read_flags(flags: Sequence[str]) -> list[tuple[str, str]]:
    pairs, words = [], iter(flags)
    for word in words:
        key, joined, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not key:
            raise ShardwiseError(f"{word!r} is neither a flag nor a flag's value.")
        if not joined and (value := next(words, "--")).startswith("--"):
            raise ShardwiseError(f"{word} is not a flag of this command. If it is the recipe's, it needs a value.")
        if not value:
            raise ShardwiseError(f"The value of --{key} is empty. Is a shell variable unset?")
        pairs.append((key, value))
    return pairs
