"""The LoRA example, on a tiny model with random weights and on generated text."""

import math
import random
import re
import runpy
import sys
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from launching import ROOT, as_a_rank, launcher, succeed

LORA = ROOT / "examples/lora.py"
WORDS = ["<end>", *"abcdefghij"]


def make_model_and_text(folder):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), initializer_range=0.2, **sizes)).save_pretrained(folder / "base")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "base")
    draw = random.Random(0).randint
    for name, count in (("train", 25), ("validation", 9)):  # the last batches leave a rank without a sample
        lines = (" ".join(WORDS[draw(1, 4) : draw(6, 11)]) for _ in range(count))
        (folder / f"{name}.txt").write_text("\n".join(lines))


def printed(output, when):
    return float(re.search(rf"perplexity {when}: (\S+)", output)[1])


def test_lora_stopped_under_fsdp_and_resumed_under_zero3_equals_one_process(tmp_path, capsys):
    make_model_and_text(tmp_path)
    command = [LORA, tmp_path / "train.txt", tmp_path / "validation.txt", "--model", tmp_path / "base"]
    command += ["--steps", 10, "--batch_size", 4, "--lr", 0.01, "--output"]
    with as_a_rank(), patch.object(sys, "argv", list(map(str, [*command, tmp_path / "alone"]))):
        runpy.run_path(str(LORA), run_name="__main__")
    alone = capsys.readouterr().out
    stopped = succeed(*launcher("fsdp"), *command, tmp_path / "moved", "--stop_at", 5)  # within the second epoch
    resumed = succeed(*launcher("zero3"), *command, tmp_path / "moved", "--resume")

    assert printed(stopped, "before") == pytest.approx(printed(alone, "before"), rel=1e-4)
    assert printed(resumed, "after") == pytest.approx(printed(alone, "after"), rel=1e-4)
    assert printed(resumed, "after") < 0.9 * printed(stopped, "before")
    adapters = [load_file(tmp_path / run / "adapter/adapter_model.safetensors") for run in ("moved", "alone")]
    torch.testing.assert_close(*adapters, rtol=1e-4, atol=1e-4)

    # Stock peft, and Transformers' own loss on one unpadded line at a time.
    model = PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(tmp_path / "base"), tmp_path / "moved/adapter")
    encoded = AutoTokenizer.from_pretrained(tmp_path / "base")((tmp_path / "validation.txt").read_text().splitlines())
    lines = [torch.tensor([ids]) for ids in encoded["input_ids"]]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in lines)
    tokens = sum(ids.numel() - 1 for ids in lines)
    assert math.exp(total / tokens) == pytest.approx(printed(resumed, "after"), rel=1e-4)
