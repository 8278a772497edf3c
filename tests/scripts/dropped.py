"""Trains tiny Transformers models with dropout and noise on padded text, and saves each one's outputs.

Usage: dropped.py FILE [MICRO_BATCH_SIZE]
"""

import sys

import torch
import transformers
from several import forget_accelerator
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from shardwise import Accelerator

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
OPTIONS = {
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "llama": {"intermediate_size": 16, "attention_dropout": 0.2},
    "bert": {"intermediate_size": 16},
}


def train(family, micro_batch_size):
    accelerator = Accelerator(micro_batch_size=micro_batch_size)
    torch.manual_seed(0)
    texts = [torch.randint(1, 20, (3 + number % 5,)) for number in range(16)]
    loader = DataLoader(texts, 7, shuffle=True, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES, **OPTIONS[family]))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    model.train()
    for tokens in loader:
        with accelerator.accumulate(model):
            hidden = model(tokens, attention_mask=tokens > 0).last_hidden_state
            accelerator.backward(((hidden - torch.randn_like(hidden)).square().mean(2) * (tokens > 0)).sum(1).mean())
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return model.eval()(texts[4][None]).last_hidden_state, accelerator.is_main_process


if __name__ == "__main__":
    outputs = {}
    for family in OPTIONS:
        outputs[family], is_main = train(family, int(sys.argv[2]) if sys.argv[2:] else None)
        forget_accelerator()
    if is_main:
        torch.save(outputs, sys.argv[1])
