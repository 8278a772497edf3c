"""Parses users' YAML and JSON, within bounds that keep every later walk over the values short."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

_DEEPEST = 50
_MOST_FROM_ALIASES = 100_000  # characters
_TOO_DEEP = f"It is nested more than {_DEEPEST} levels deep."


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Parse as `json.loads` does. Any fault is a ValueError of one line."""
    try:
        document = json.loads(text, **options)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [document]
    for _ in range(_DEEPEST + 1):
        if not (nests := [value for value in level if isinstance(value, dict | list)]):
            return document
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    raise ValueError(_TOO_DEEP)


def parse_yaml(text: str | bytes) -> Any:
    """Parse as `yaml.safe_load` does. Any fault is a ValueError of one line."""
    try:
        check_yaml(text)
        return yaml.safe_load(text)
    except (yaml.YAMLError, LookupError, AttributeError) as error:
        raise ValueError(describe_yaml_error(error, text)) from error


def describe_yaml_error(error: Exception, text: str | bytes) -> str:
    """Say on one line what a YAML loader found wrong with the text, and where."""
    if isinstance(error, yaml.reader.ReaderError):  # libyaml gives the place in bytes
        lines = (text.encode() if isinstance(text, str) else text)[: error.position].split(b"\n")
        column = len(lines[-1].decode(errors="replace")) + 1
        return f"It is not valid YAML at line {len(lines)}, column {column}: {error.reason}."
    if not isinstance(error, yaml.MarkedYAMLError):  # as in `!!bool 3`
        return "It has a value that does not fit its !!tag."
    place, start = (
        mark and f"line {mark.line + 1}, column {mark.column + 1}" for mark in (error.problem_mark, error.context_mark)
    )
    context = f" ({error.context} at {start})" if error.context and start not in (None, place) else ""
    return f"It is not valid YAML at {place}: {error.problem}{context}."


def check_yaml(text: str | bytes) -> None:
    """Raise ValueError if the text, with its aliases written out, is too deep, too large or endless.

    It reads events, since building the values is what overflows the stack. Bad syntax raises YAMLError.
    """
    anchors: dict[str | None, tuple[int, int] | None] = {}  # each one's size and height; None until it ends
    nests: list[tuple[str | None, int]] = []  # the open ones' anchors, and the size before each
    reached = [0]  # the deepest level within each of them
    size = from_aliases = 0
    for event in _events(text):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = None
            nests.append((event.anchor, size))
            reached.append(len(nests))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), deepest = nests.pop(), reached.pop()
            anchors[anchor] = size - before, deepest - len(nests)
            reached[-1] = max(reached[-1], deepest)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1, 0
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            if (target := anchors.get(event.anchor, (0, 0))) is None:
                raise ValueError(f"Its alias *{event.anchor} is inside the value that it stands for.")
            size, from_aliases = size + target[0], from_aliases + target[0]
            reached[-1] = max(reached[-1], len(nests) + target[1])
        if reached[-1] > _DEEPEST:
            raise ValueError(_TOO_DEEP)
        if from_aliases > _MOST_FROM_ALIASES:
            raise ValueError(f"Its aliases stand for more than {_MOST_FROM_ALIASES:,} characters.")


def _events(text: str | bytes) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may meet its own limit first
            raise ValueError(_TOO_DEEP) from error
        raise
