"""The `--data.*` options for text."""

from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home

MIN_WORDS = 3  # <eos>, <unk> and one more
MAX_GENERATED_TOKENS = 50_000_000
MAX_GENERATED_WORDS = 1_000_000
MAX_WINDOW = 100_000


@dataclass
class TextConfig:
    """Word-level text. With neither a path nor generated_tokens, WikiText-2 is downloaded and cached."""

    path: Path | None = None
    """Folder of train, valid and test text, as UTF-8 or Parquet files. They are always used whole."""
    generated_tokens: int | None = None
    """Without a path, generate this many training tokens, and a tenth as many each for validation and testing."""
    generated_words: int = 200
    """Size of the generated text's vocabulary, <eos> and <unk> included."""
    max_words: int | None = None
    """Largest vocabulary, <eos> and <unk> included: the rarest training words become <unk>. Unset: keep all."""
    window: int = 35
    """Tokens of a stream in one step, which is as far back as gradients reach."""

    def __post_init__(self) -> None:
        if self.path is not None:
            self.path = expand_home(self.path, "data.path")
        _require_within("generated_tokens", self.generated_tokens, 1, MAX_GENERATED_TOKENS)
        _require_within("generated_words", self.generated_words, MIN_WORDS, MAX_GENERATED_WORDS)
        _require_within("max_words", self.max_words, MIN_WORDS)
        _require_within("window", self.window, 1, MAX_WINDOW)


def _require_within(field: str, value: int | None, minimum: int, maximum: int | None = None) -> None:
    if value is None:
        return
    if value < minimum:
        raise ShardwiseError(f"data.{field} must be at least {minimum}, not {value:,}.")
    if maximum is not None and value > maximum:
        raise ShardwiseError(f"data.{field} must be at most {maximum:,}, not {value:,}.")
