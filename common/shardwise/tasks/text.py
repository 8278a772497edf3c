"""`shardwise predict` for an LSTM run: score a text, and continue it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from shardwise.checkpoints.model_file import load_model
from shardwise.data.text.corpus import END_OF_LINE, look_up, read_words
from shardwise.errors import ShardwiseError
from shardwise.models.lstm import LanguageModel, LSTMConfig
from shardwise.tasks.predict import check_output, input_path, start_device, writing
from shardwise.utils.files import write_text

CHUNK = 1024  # tokens scored at once
SHOWN_CHARACTERS = 400  # of the continuation, on the screen


@dataclass
class _Reader:
    """A model part-way through one stream of tokens."""

    model: LanguageModel
    token: Tensor
    """The next input, shaped (1,), on the model's device."""
    state: Tensor | None = None

    def read(self, targets: Tensor) -> float:
        """Move on past `targets`, and return their summed loss."""
        targets = targets.to(self.token)
        inputs = torch.cat([self.token, targets[:-1]])
        scores, self.state = self.model.log_likelihoods(inputs[None], self.state, targets[None])
        self.token = targets[-1:]
        return -scores.double().sum().item()

    def write(self, temperature: float, generator: torch.Generator) -> int:
        """Choose the next token, and move on past it."""
        logits, self.state = self.model(self.token[None], self.state)
        logits = logits[0, -1].cpu().double()  # drawn on the CPU, where a seed means the same with or without a GPU
        if temperature == 0:
            choice = logits.argmax(0, keepdim=True)
        else:
            choice = torch.multinomial(((logits - logits.max()) / temperature).exp(), 1, generator=generator)
        self.token = choice.to(self.token)
        return int(choice)


@torch.no_grad()
def predict(run: Path, source: str, output: Path, steps: int = 50, temperature: float = 1.0, seed: int = 0) -> str:
    """Write the text's score and its continuation, and return the lines that describe them."""
    if steps < 0:
        raise ShardwiseError(f"--steps must be at least 0, not {steps}.")
    if not 0 <= temperature < math.inf:
        raise ShardwiseError(f"--temperature must be finite and at least 0, not {temperature}.")
    path = input_path(source)
    check_output(output, path, run)
    device = start_device()
    weights, about = load_model(run)
    vocabulary = about["vocabulary"]
    model = LanguageModel(LSTMConfig(**about["config"]["model"]), len(vocabulary))
    model.load_state_dict(weights)
    reader = _Reader(model.to(device).eval(), torch.tensor([vocabulary.index(END_OF_LINE)], device=device))

    report = _score(reader, path, vocabulary)
    generator = torch.Generator().manual_seed(seed % 2**64)
    rounds = tqdm(range(steps), unit="word", delay=2, leave=False, disable=None)
    continuation = " ".join(vocabulary[reader.write(temperature, generator)] for _ in rounds)
    _save(output, {**report, "continuation": continuation})

    line = (
        f"Wrote {output}: perplexity {report['perplexity']:.2f} over {report['tokens']:,} tokens, "
        f"{report['unknown_words']:,} of them not in the vocabulary."
    )
    shown = continuation[:SHOWN_CHARACTERS] + " ..." * (len(continuation) > SHOWN_CHARACTERS)
    return f"{line}\nContinuation: {shown}" if steps else line


def _score(reader: _Reader, path: Path, vocabulary: list[str]) -> dict[str, Any]:
    """Score every token, but leave `reader` before the last <eos>, so that it can finish the last line."""
    numbers = {word: number for number, word in enumerate(vocabulary)}
    total, count, unknown = 0.0, 0, 0
    held = torch.empty(0, dtype=torch.int32)
    with tqdm(unit="token", unit_scale=True, delay=2, leave=False, disable=None) as bar:
        for words in read_words(path):
            block, missing = look_up(words, numbers)
            count, unknown = count + len(block), unknown + missing
            tokens = torch.cat([held, torch.from_numpy(block)])
            tokens, held = tokens[:-1], tokens[-1:]
            for start in range(0, len(tokens), CHUNK):
                chunk = tokens[start : start + CHUNK]
                total += reader.read(chunk)
                bar.update(len(chunk))
    total += _Reader(reader.model, reader.token, reader.state).read(held)
    loss = total / count
    perplexity = torch.tensor(loss, dtype=torch.float64).exp().item()  # math.exp would raise on overflow
    if not math.isfinite(perplexity):
        raise ShardwiseError(f"The model's loss on {path} is {loss:g}: its training diverged. Train with a lower --lr.")
    return {"tokens": count, "unknown_words": unknown, "loss": loss, "perplexity": perplexity}


def _save(output: Path, report: dict[str, Any]) -> None:
    if output.suffix.lower() == ".json":
        text = json.dumps(report, indent=2, ensure_ascii=False)
    else:
        text = "\n".join(f"{key.replace('_', ' ')}: {value}".rstrip() for key, value in report.items())
    with writing(output):
        write_text(output, text + "\n")
