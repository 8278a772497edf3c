"""model.safetensors: a run's best weights, whole and under their plain names, with what is needed to use them."""

import json
import struct
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from shardwise.checkpoints import MODEL_FILE
from shardwise.checkpoints.store import Checkpoint
from shardwise.errors import ShardwiseError
from shardwise.files import replacing

FORMAT = 1


def export_model(checkpoint: Checkpoint, path: Path, description: dict[str, Any]) -> None:
    """Copy the weights over run by run. safetensors' own writer would need the whole model in memory."""
    tensors = checkpoint.tensors
    keys = {key.removeprefix("model/"): key for key in tensors.index if key.startswith("model/")}
    keys |= {alias: keys[name] for alias, name in checkpoint.manifest["aliases"].items()}
    # Widest elements first, which keeps every tensor aligned.
    keys = dict(sorted(keys.items(), key=lambda item: (-tensors.dtype(item[1]).itemsize, item[0])))

    metadata = {"format": "pt", "shardwise": json.dumps({"format": FORMAT, **description})}
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, key in keys.items():
        shape, dtype = tensors.index[key]["shape"], tensors.dtype(key)
        end = offset + prod(shape) * dtype.itemsize
        header[name] = {"dtype": _dtype_code(dtype), "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for key in keys.values():
            for run in tensors.runs(key, 0, prod(tensors.index[key]["shape"])):
                file.write(run.view(torch.uint8).numpy().data)


def read_description(path: Path) -> dict[str, Any]:
    """What `export_model` stored beside the weights; nothing if the file is absent, broken or not ours."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {}).get("shardwise", "{}"))
    except (FileNotFoundError, SafetensorError):
        return {}
    if description.get("format", FORMAT) > FORMAT:
        raise ShardwiseError(f"{path} has format {description['format']}, which needs a newer Shardwise.")
    return description


def load_model(run: Path | str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """A run's best weights, and their description: `recipe`, `config`, `step`, `epoch` and the recipe's own keys."""
    path = Path(run).expanduser() / MODEL_FILE
    return load_file(path), read_description(path)


def _dtype_code(dtype: torch.dtype) -> str:
    if dtype in (special := {torch.bool: "BOOL", torch.bfloat16: "BF16", torch.complex64: "C64"}):
        return special[dtype]
    return f"{'F' if dtype.is_floating_point else 'I' if dtype.is_signed else 'U'}{8 * dtype.itemsize}"
