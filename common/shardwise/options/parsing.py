"""Flags and YAML layers, read into a dataclass with errors that name the file and the option."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import (
    SUPPRESS,
    ArgumentError,
    ArgumentParser,
    Namespace,
    get_loader,
    set_dumper,
    set_loader,
    set_parsing_settings,
)

from shardwise.errors import ShardwiseError
from shardwise.utils.documents import check_yaml, describe_yaml_error

_UNKNOWN_OPTION = re.compile(
    r"unrecognized arguments: --([^\s=]+).*|Option '(.+)' is not accepted|Group '(.+)' does not accept option '(.+)'"
)


class _LayerParser(ArgumentParser):
    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        with _naming(path):
            return super().parse_path(path, *args, **kwargs)

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        return super().parse_string(content + "\n", *args, **kwargs)  # by which _load_yaml tells a file from a flag


class OptionParser:
    """Parses flags and `--config` files into the fields of a config dataclass."""

    def __init__(self, config_type: type, description: str | None) -> None:
        # A section with a base class that is no dataclass would otherwise be asked for as a class to import.
        set_parsing_settings(docstring_parse_attribute_docstrings=True, subclasses_disabled=[is_dataclass])
        self._sections = sections = {field.name for field in fields(config_type) if is_dataclass(field.type)}
        set_loader("layers", lambda text: _load_yaml(text, sections), exceptions=(yaml.YAMLError,))
        set_dumper("layers", lambda values: yaml.safe_dump(values, sort_keys=False))
        self._parser = parser = _LayerParser(
            description=description, usage="%(prog)s [options]", exit_on_error=False, parser_mode="layers"
        )
        parser.add_argument("--config", action="config", help="A YAML file of these options. Repeat it to add layers.")
        parser.add_argument("--local_rank", type=int, help=SUPPRESS, default=SUPPRESS)  # the deepspeed launcher's
        parser.add_class_arguments(config_type, help="Options")
        self._defaults = parser.get_defaults()

    def values(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the dataclass's arguments."""
        if "" in arguments:
            raise ShardwiseError("An argument is empty. Is a shell variable unset?")
        for word, value in pairwise(arguments):
            if word == "--data" and os.path.isdir(value):  # noqa: PTH112 (Path's raises for long inline YAML)
                raise ShardwiseError(f"--data {value} is a folder, not a YAML file of options. Is --data.path meant?")
        for before, word in pairwise(["", *arguments]):
            flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
            if flag.removeprefix("--") in self._sections and os.path.isfile(file := os.path.expanduser(value)):  # noqa: PTH111, PTH113
                read_yaml(Path(file))  # jsonargparse would not name it
            try:
                with suppress(yaml.YAMLError, UnicodeError):  # a path, perhaps
                    check_yaml(value)
            except ValueError as error:
                raise ShardwiseError(f"The value of {flag}: {error}") from error
        try:
            parsed = self._parser.parse_args(list(arguments))
            self._refuse_empty_values(parsed)
            values = self._parser.instantiate(parsed)
        except (ArgumentError, yaml.YAMLError) as error:
            raise ShardwiseError(_UNKNOWN_OPTION.sub(self._unknown, str(error))) from error
        except RecursionError:  # a dotted key of hundreds of parts
            raise ShardwiseError("An option is nested too deep.") from None
        return {key: value for key, value in vars(values).items() if key not in ("config", "local_rank")}

    def _refuse_empty_values(self, parsed: Namespace) -> None:
        """Refuse a file's null for an option that cannot be unset. jsonargparse checks only a flag's."""
        for key, value in parsed.items():
            if value is None and self._defaults.get(key) is not None:
                try:
                    self._parser.parse_args([f"--{key}=null"])
                except ArgumentError:
                    raise ShardwiseError(f"{key} has no value in a config file. Give one, or remove it.") from None

    def _unknown(self, match: re.Match[str]) -> str:
        name, dashes = ".".join(filter(None, match.groups())), "--" if match[1] else ""
        known = [*self._defaults.keys()]
        in_a_section = [option for option in known if option.endswith(f".{name}")]
        similar = in_a_section or get_close_matches(name, known, n=1, cutoff=0.75)
        hint = f"Is {dashes}{similar[0]} meant?" if similar else "Its --help lists them."
        return f"{dashes}{name} is not an option of this recipe. {hint}"


@contextmanager
def _naming(path: object) -> Iterator[None]:
    """Put a file's name before a refusal of its contents."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ShardwiseError(f"{path}: It is not UTF-8 text. Save it as UTF-8.") from error
    except ShardwiseError as error:
        raise ShardwiseError(f"{path}: {error}") from error


def read_yaml(path: Path) -> Any:
    """Read a file as recipes read their configs: 1e-3 is a number, and a repeated key is an error."""
    with _naming(path):
        return _load_yaml(path.read_text(encoding="utf-8-sig") + "\n", set())


def _load_yaml(text: str, sections: set[str]) -> Any:
    """Parse a file's text, which has a newline, or a flag's value. An empty file or section sets nothing."""
    try:
        check_yaml(text)
        value = get_loader("yaml")(text)
    except UnicodeError:
        return text  # a path whose name is not UTF-8
    except ValueError as error:
        raise ShardwiseError(str(error)) from error
    except (yaml.YAMLError, LookupError, AttributeError) as error:
        if isinstance(error, yaml.YAMLError) and "\n" not in text:
            raise  # jsonargparse then takes a flag's value as plain text
        raise ShardwiseError(describe_yaml_error(error, text)) from error
    if isinstance(value, dict):
        _refuse_repeated_keys(yaml.compose(text), set())
        return {key: item for key, item in value.items() if item is not None or key not in sections}
    return {} if value is None and "\n" in text else value


def _refuse_repeated_keys(node: yaml.Node | None, seen: set[str], prefix: str = "") -> None:
    """Refuse a repeated key, dotted or nested: YAML keeps the last, so a second `model:` would drop the first."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if (name := f"{prefix}{key.value}") in seen:
            raise ShardwiseError(f"It has {name} a second time, on line {key.start_mark.line + 1}.")
        seen.add(name)
        _refuse_repeated_keys(value, seen, f"{name}.")
    for item in node.value if isinstance(node, yaml.SequenceNode) else ():
        _refuse_repeated_keys(item, set())
