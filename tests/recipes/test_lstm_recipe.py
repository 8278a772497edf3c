"""The LSTM recipe on one process. test_backends.py and test_ordering.py have it on several."""

import json
import math

import pytest
import torch
from torch import nn

from launching import BIN, LSTM, column, fail, losses, run_here, succeed, summary
from shardwise.checkpoints.model_file import load_model
from shardwise.data.text import TextConfig, load_text
from shardwise.models.lstm import LanguageModel, LSTMConfig

STREAMS, WINDOW = 3, 5


def write_text(folder, animal="cat"):
    folder.mkdir()
    lines = [f"the {animal} sat on mat {number % 7} and {number % 3}" for number in range(23)]
    for name, count in (("train", 23), ("valid", 4), ("test", 7)):
        (folder / f"{name}.txt").write_text("\n".join(lines[:count]) + "\n")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lstm")
    own = [*LSTM, "--data.path", write_text(folder / "my text"), "--data.window", WINDOW, "--batch_size", STREAMS]
    own += ["--sorter", "null", "--decay_epochs", 2]
    runs = {
        "own": own,
        "reset": [*own, "--carry_state", "false"],
        "plateau": [*own, "--schedule", "plateau", "--decay_epochs", 1, "--lr", 30, "--epochs", 6],
        "refused-vocabulary": [*own, "--stop_at_step", 2],
    }
    commands = [[*command, "--output", folder / name] for name, command in runs.items()]
    commands.append([*own, "--data.path", write_text(folder / "other", "old dog"), "--output", commands[-1][-1]])
    tuning = ["--data.path", folder / "other", "--init_from", folder / "own", "--epochs", 1]
    commands.append([*own, *tuning, "--output", folder / "tuned"])
    run_here(*commands)
    return folder


def stream_losses(model, tokens, start, state_carries=True):
    """Each window's losses in each stream, by the book."""
    previous = torch.cat([torch.tensor([start]), tokens[:-1].long()])
    streams = list(zip(previous.tensor_split(STREAMS), tokens.long().tensor_split(STREAMS), strict=True))
    states = [None] * STREAMS
    for begin in range(0, len(streams[0][0]), WINDOW):
        window = []
        for number, (inputs, targets) in enumerate(streams):
            if begin < len(inputs):
                logits, state = model(inputs[None, begin : begin + WINDOW], states[number])
                states[number] = state if state_carries else None
                window.append(nn.functional.cross_entropy(logits[0], targets[begin : begin + WINDOW], reduction="none"))
        yield torch.cat(window)


@pytest.mark.parametrize("name", ["own", "reset"])
def test_training_is_truncated_backpropagation_with_the_paper_s_optimizer(folder, name):
    text = load_text(TextConfig(path=folder / "my text"))
    torch.manual_seed(0)
    model = LanguageModel(LSTMConfig(width=16), len(text.vocabulary))
    optimizer, expected = torch.optim.SGD(model.parameters(), 1.0, 0.9), []
    for epoch in range(3):
        optimizer.param_groups[0]["lr"] = 1.0 if epoch < 2 else 0.1
        for window in stream_losses(model, text.train, text.vocabulary.index("<eos>"), name == "own"):
            window.mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            optimizer.zero_grad()
            expected.append(window.mean().item())
    assert losses(folder / name) == pytest.approx(expected, rel=1e-3)


def test_perplexity_is_over_every_token(folder):
    weights, about = load_model(folder / "own")
    model = LanguageModel(LSTMConfig(**about["config"]["model"]), len(about["vocabulary"]))
    model.load_state_dict(weights)
    text = load_text(TextConfig(path=folder / "my text"))
    each = torch.cat(list(stream_losses(model, text.test, about["vocabulary"].index("<eos>"))))
    metrics = summary(folder / "own")["metrics"]
    assert metrics["test/samples"] == len(each) == 7 * 9
    assert metrics["test/perplexity"] == pytest.approx(math.exp(each.mean().item()), rel=1e-5)


def test_the_rate_falls_after_each_epoch_without_a_better_loss(folder):
    validation, rates = column(folder / "plateau", "val/loss"), column(folder / "plateau", "lr")[::14]
    worse = [loss >= min(validation[:epoch], default=math.inf) for epoch, loss in enumerate(validation)]
    assert any(worse[:-1])
    assert rates == pytest.approx([30 * 0.1 ** sum(worse[:epoch]) for epoch in range(6)])


def test_another_vocabulary_is_refused(folder):
    assert "vocabulary_size was 15 and is now 16" in (folder / "refused-vocabulary.txt").read_text()


def test_fine_tuning_keeps_the_words_of_the_weights(folder):
    assert load_model(folder / "tuned")[1]["vocabulary"] == load_model(folder / "own")[1]["vocabulary"]
    words = load_model(folder / "own")[1]["vocabulary"]
    text = load_text(TextConfig(path=folder / "other")).in_vocabulary(words)
    assert [words[token] for token in text.train[:5]] == ["the", "<unk>", "<unk>", "sat", "on"]


def test_predict_scores_and_continues_a_text(folder, tmp_path):
    (tmp_path / "in.txt").write_text("the cat sat on mat 1 and 1\nthe cat\n")
    command = [BIN / "shardwise", "predict", folder / "own", tmp_path / "in.txt", "--output", tmp_path / "out.json"]
    succeed(*command, "--steps", 3, "--temperature", 0)
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["tokens"], len(result["continuation"].split())) == (12, 3)
    assert result["perplexity"] < 15
    assert "--start does not apply" in fail(*command, "--start", "2020-01-01")
