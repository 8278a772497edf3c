"""What files, the download and the generator all deliver: a vocabulary, and three texts as numbers into it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Self

import numpy as np

from shardwise.data.splits import SPLITS, Split
from shardwise.data.text.words import END_OF_LINE, UNKNOWN, look_up, read_words
from shardwise.errors import ShardwiseError
from shardwise.utils.fingerprint import fingerprint

MAX_WORDS = 1_000_000  # they go into the header of model.safetensors, which cannot be read beyond 100 MB


@dataclass(frozen=True)
class Corpus:
    words: list[str]
    tokens: dict[Split, np.ndarray]
    """int32 indices into `words`."""

    @classmethod
    def read(cls, files: dict[Split, list[Path]], max_words: int | None) -> Self:
        """The words are those of the training text, with <eos> and <unk>."""

        def blocks(split: Split) -> Iterator[list[str]]:
            return chain.from_iterable(map(read_words, files[split]))

        numbers = defaultdict(count(2).__next__, {END_OF_LINE: 0, UNKNOWN: 1})
        train = []
        for words in blocks("train"):
            train.append(np.fromiter(map(numbers.__getitem__, words), np.int32, len(words)))
            if min(len(numbers), max_words or len(numbers)) > MAX_WORDS:
                raise ShardwiseError(
                    f"{files['train'][0]} has more than {MAX_WORDS:,} different words, which is the limit of a "
                    "vocabulary. Set data.max_words to that or fewer, and the rarest become <unk>."
                )
        tokens: dict[Split, np.ndarray] = {"train": np.concatenate(train)}
        for split in SPLITS[1:]:
            tokens[split] = np.concatenate([look_up(words, numbers)[0] for words in blocks(split)])
        return cls(list(numbers), tokens)

    def by_frequency(self, max_words: int | None) -> "Corpus":
        """Renumbered with the most frequent training word first, ties by code point, and the rarest as <unk>."""
        counts = np.bincount(self.tokens["train"], minlength=len(self.words)).tolist()
        unknown, end_of_line = self.words.index(UNKNOWN), self.words.index(END_OF_LINE)

        def rank(number: int) -> tuple[int, str]:
            return -counts[number], self.words[number]

        ordinary = sorted(set(range(len(self.words))) - {unknown, end_of_line}, key=rank)
        room = len(ordinary) if max_words is None else max_words - 2
        counts[unknown] += sum(counts[number] for number in ordinary[room:])
        kept = sorted([*ordinary[:room], unknown, end_of_line], key=rank)
        renumbered = np.full(len(self.words), kept.index(unknown), np.int32)
        renumbered[kept] = np.arange(len(kept))
        tokens = {split: renumbered[numbers] for split, numbers in self.tokens.items()}
        return Corpus([self.words[number] for number in kept], tokens)

    def fingerprint(self) -> str:
        """Of words and tokens, not of bytes: the download and a copy with CRLF line ends are the same text."""
        texts = ((f"\n{len(self.tokens[split])}\n", self.tokens[split].data) for split in SPLITS)
        return fingerprint(chain([" ".join(self.words)], *texts))
