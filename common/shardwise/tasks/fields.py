"""`shardwise predict` for a TFNO run: map input fields, on any grid, to output fields in physical units."""

import logging
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoints.model_file import load_model
from shardwise.data.darcy import Normalizer
from shardwise.data.darcy.files import first_not_finite, load_tensors, report_unused_arrays
from shardwise.data.darcy.normalizer import ChannelStatistics
from shardwise.errors import ShardwiseError
from shardwise.models.tfno import TFNO, TFNOConfig, relative_l2
from shardwise.tasks.predict import check_output, input_path, start_device, writing
from shardwise.utils.files import replacing

logger = logging.getLogger(__name__)

_SUFFIXES = (".pt", ".npy", ".npz")
_POINTS_IN_A_BATCH = 2**16
_USUAL_SPREAD = 5  # an input's std may differ by this factor from the training data's, and its mean by this many stds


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
    _warn_of_other_units(x, normalizer.input, path)
    if config.frequency_shift == "odd_grids" and axes > 1:
        logger.warning(
            "This model has frequency_shift odd_grids: it is right only on grids that are odd or even as its own was."
        )
    batches = x.split(max(1, _POINTS_IN_A_BATCH // x[0, 0].numel()))
    y = torch.cat([normalizer.decode_target(model(normalizer.encode_input(part.to(device)))).cpu() for part in batches])
    if (sample := first_not_finite(y)) is not None:
        raise ShardwiseError(f"{path}: the prediction for sample {sample} has NaN or infinite values.")
    has_channel_axis = given.ndim == axes + 2 or about["in_channels"] > 1
    laid_out = y if has_channel_axis or about["out_channels"] > 1 else y[:, 0]
    _write(output, laid_out[0] if given.ndim == axes + (about["in_channels"] > 1) else laid_out)

    line = f"Wrote {output}: {len(y):,} field(s) on a grid of {'x'.join(map(str, y.shape[2:]))}."
    if truth is None:
        return line
    if reason := _why_incomparable(truth, y):
        report_unused_arrays(path, ["y"], reason)
        return line
    error = relative_l2(y, truth.reshape(y.shape))
    return f"{line} Their mean relative L2 error against the input's y is {error:.4g}."


def _warn_of_other_units(x: Tensor, trained: ChannelStatistics, path: Path) -> None:
    """Warn of inputs far from the training data's values. The files carry no units, so nothing else shows it."""
    given = ChannelStatistics.measure(x)
    for channel, values in enumerate(zip(given.mean, given.std, trained.mean, trained.std, strict=True)):
        mean, std, usual_mean, usual_std = values
        reach = _USUAL_SPREAD * usual_std
        if not usual_std / _USUAL_SPREAD <= std <= reach or abs(mean - usual_mean) > reach + 1e-6 * abs(usual_mean):
            logger.warning(
                "%s: channel %d has mean %.3g and std %.3g, but the model was trained on %.3g and %.3g. "
                "Is it in other units?",
                *(path, channel, *values),
            )


def _why_incomparable(truth: Any, y: Tensor) -> str | None:
    if not _is_real(truth):
        return "it is not an array of real numbers"
    if truth.squeeze().shape != y.squeeze().shape:
        return f"it has shape {tuple(truth.shape)}, but the predictions have {tuple(y.shape)}"
    truth = truth.reshape(y.shape).float()
    if (sample := first_not_finite(truth)) is not None:
        return f"sample {sample} has NaN or infinite values"
    if len(all_zero := (~truth.flatten(2).any(2)).nonzero()):
        return "sample {} is all zero in channel {}, so its relative error is undefined".format(*all_zero[0].tolist())
    return None


def _is_real(array: Any) -> bool:
    return isinstance(array, Tensor) and not array.is_complex() and array.layout == torch.strided


def _read(path: Path) -> tuple[Tensor, Any]:
    """Read the input fields, and the true outputs if the file has them."""
    contents: Any = load_tensors(path) if path.suffix.lower() == ".pt" else _load_arrays(path)
    arrays = contents if isinstance(contents, dict) else {"x": contents}
    real = [name for name, array in arrays.items() if _is_real(array)]
    name = real[0] if len(real) == 1 and not arrays.keys() & {"x", "y"} else "x"
    if name not in real:
        raise ShardwiseError(f"{path} must hold one array of real numbers, or several of which one is named x.")
    report_unused_arrays(path, arrays.keys() - {name, "y"})
    return arrays[name].float(), arrays.get("y")


def _load_arrays(path: Path) -> dict[str, Any]:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, BadZipFile) as error:
        raise ShardwiseError(f"{path} is damaged, or not a NumPy file of plain arrays.") from error
    return {
        name: torch.from_numpy(np.asarray(a, np.float32)) if a.dtype.kind in "biuf" else a for name, a in arrays.items()
    }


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
    with writing(output), replacing(output) as draft, draft.open("wb") as file:
        match output.suffix.lower():
            case ".pt":
                torch.save({"y": y.clone()}, file)
            case ".npz":
                np.savez(file, y=y.numpy())
            case _:
                np.save(file, y.numpy())
