"""Text from a Markov chain with Zipf's word frequencies: knowing the last word helps to predict the next."""

import numpy as np

from shardwise.data.splits import Split
from shardwise.data.text.corpus import Corpus
from shardwise.data.text.words import END_OF_LINE, UNKNOWN

SUCCESSORS = 3  # of each word
FOLLOW = 0.8  # the chance that the next word is one of them, and not a fresh draw


def generate(train_tokens: int, vocabulary_size: int) -> Corpus:
    """The same text for every run's seed. It is quicker to make than to cache."""
    words = [f"w{number}" for number in range(vocabulary_size - 2)]
    words.insert(3, END_OF_LINE)  # about their ranks in real text
    words.insert(5, UNKNOWN)
    cumulative = np.cumsum(1 / np.arange(1, vocabulary_size + 1))

    def draw(random: np.random.RandomState, count: int) -> np.ndarray:
        return np.searchsorted(cumulative, random.random_sample(count) * cumulative[-1]).astype(np.int32)

    # NumPy keeps RandomState's streams the same in every release.
    successors = draw(np.random.RandomState(0), vocabulary_size * SUCCESSORS).reshape(-1, SUCCESSORS)

    def walk(seed: int, count: int) -> np.ndarray:
        random = np.random.RandomState(seed)
        tokens = draw(random, count)
        follows = np.append(random.random_sample(count) < FOLLOW, False)
        follows[0] = False
        # A fresh draw forgets the past, so the runs between fresh draws can all advance together.
        places = np.flatnonzero(~follows[:-1])
        while (places := places[follows[places + 1]] + 1).size:
            tokens[places] = successors[tokens[places - 1], random.randint(SUCCESSORS, size=places.size)]
        return tokens

    held_out = max(train_tokens // 10, 1)
    tokens: dict[Split, np.ndarray] = {
        "train": walk(1, train_tokens),
        "validation": walk(2, held_out),
        "test": walk(3, held_out),
    }
    return Corpus(words, tokens)
