"""`shardwise predict` for a TFNO run: map input fields, on any grid, to output fields in physical units."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoints.model_file import load_model
from shardwise.data.darcy import Normalizer
from shardwise.data.darcy.files import first_not_finite, load_tensors
from shardwise.errors import ShardwiseError
from shardwise.files import replacing
from shardwise.models.tfno import TFNO, TFNOConfig, relative_l2
from shardwise.predict.common import check_output, input_path, start_device

_SUFFIXES = (".pt", ".npy", ".npz")
_POINTS_IN_A_BATCH = 2**16


@torch.no_grad()
def predict(run: Path, source: str, output: Path) -> str:
    """Write the predictions, laid out as the input is, and return a line that describes them."""
    path = input_path(source)
    check_output(output, path, run)
    for file in (path, output):
        if file.suffix.lower() not in _SUFFIXES:
            raise ShardwiseError(f"{file} must be a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file.")
    device = start_device()
    weights, about = load_model(run)
    config = TFNOConfig(**about["config"]["model"])
    model = TFNO(config, about["in_channels"], about["out_channels"])
    model.load_state_dict(weights)
    model.to(device).eval()
    normalizer = Normalizer.from_dict(about["normalizer"])

    given, truth = _read(path)
    axes = len(config.n_modes)
    x = _as_batch(given, about["in_channels"], axes, path)
    batches = x.split(max(1, _POINTS_IN_A_BATCH // x[0, 0].numel()))
    y = torch.cat([normalizer.decode_target(model(normalizer.encode_input(part.to(device)))).cpu() for part in batches])
    has_channel_axis = given.ndim == axes + 2 or about["in_channels"] > 1
    laid_out = y if has_channel_axis or about["out_channels"] > 1 else y[:, 0]
    _write(output, laid_out[0] if given.ndim == axes + (about["in_channels"] > 1) else laid_out)

    line = f"Wrote {output}: {len(y):,} field(s) on a grid of {'x'.join(map(str, y.shape[2:]))}."
    if truth is not None and truth.numel() == y.numel():
        line += f" Their mean relative L2 error against the input's y is {relative_l2(y, truth.reshape(y.shape)):.4g}."
    return line


def _read(path: Path) -> tuple[Tensor, Tensor | None]:
    """The input fields, and the true outputs if the file has them."""
    contents: Any = load_tensors(path) if path.suffix.lower() == ".pt" else _load_arrays(path)
    arrays = contents if isinstance(contents, dict) else {"x": contents}
    if len(arrays) == 1 and "y" not in arrays:
        arrays = {"x": next(iter(arrays.values()))}
    if not isinstance(x := arrays.get("x"), Tensor) or x.is_complex() or x.layout != torch.strided:
        raise ShardwiseError(f"{path} must hold one array of real numbers, or several of which one is named x.")
    return x.float(), y.float() if isinstance(y := arrays.get("y"), Tensor) else None


def _load_arrays(path: Path) -> dict[str, Tensor]:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, BadZipFile) as error:
        raise ShardwiseError(f"{path} is damaged, or not a NumPy file of plain arrays.") from error
    return {name: torch.from_numpy(np.asarray(a, np.float32)) for name, a in arrays.items() if a.dtype.kind in "biuf"}


def _as_batch(fields: Tensor, channels: int, axes: int, path: Path) -> Tensor:
    leading = fields.shape[: max(0, fields.ndim - axes)]
    fits = (leading[-1:] == (channels,) and len(leading) <= 2) or (channels == 1 and len(leading) <= 1)
    if fields.ndim < axes or not fits or not fields.numel():
        raise ShardwiseError(
            f"{path} has shape {tuple(fields.shape)}, but the model takes (samples, {channels} channel(s), "
            f"a {axes}-D grid). The samples' axis can be left out, and that of a single channel."
        )
    batch = fields.reshape(-1, channels, *fields.shape[-axes:])
    if (sample := first_not_finite(batch)) is not None:
        raise ShardwiseError(f"{path}: sample {sample} has NaN or infinite values.")
    return batch


def _write(output: Path, y: Tensor) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as draft, draft.open("wb") as file:
        match output.suffix.lower():
            case ".pt":
                torch.save({"y": y.clone()}, file)
            case ".npz":
                np.savez(file, y=y.numpy())
            case _:
                np.save(file, y.numpy())
