"""`shardwise import-graphcast`: a checkpoint in DeepMind's published layout as a run folder."""

import zlib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
import xarray as xr
import yaml

from shardwise.checkpoints import MODEL_FILE
from shardwise.checkpoints.model_file import model_bytes
from shardwise.data.era5.names import describe
from shardwise.data.weather import WeatherTask
from shardwise.data.weather.forcings import FORCINGS, PROGRESS
from shardwise.data.weather.task import Statistic
from shardwise.errors import ShardwiseError
from shardwise.models.graphcast import GraphCastConfig
from shardwise.models.graphcast.convert import convert_deepmind_weights
from shardwise.utils.files import flush_to_disk

# A checkpoint stores only how long its inputs last. The step is that of all the published models.
_STEP_HOURS, _INPUT_DURATION = 6, "12h"

Checkpoint = Mapping[str, np.ndarray]


def import_graphcast(params: Path, stats: Path, output: Path) -> str:
    """Write the run folder, and return the checkpoint's licence."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ShardwiseError(f"--output {output} already exists. Give a new folder.")
    checkpoint = _read_checkpoint(params)
    config, task = _model_config(checkpoint), _task(checkpoint, stats)
    weights = convert_deepmind_weights(checkpoint, config)
    channels = (
        weights["grid_embedding.embed_linear0_channels_weight"].shape[1],
        len(weights[f"output.decode_linear{config.hidden_layers}_bias"]),
    )
    if channels != (task.in_channels, task.out_channels):
        raise ShardwiseError(
            f"The checkpoint's weights have {channels[0]} input and {channels[1]} output channels, but its "
            f"task_config with the statistics in {stats} makes {task.in_channels} and {task.out_channels}."
        )
    settings = {"model": asdict(config)}
    about = {key: str(checkpoint.get(key, "not stated")) for key in ("description", "license")}
    description = {"recipe": "graphcast", "config": settings, "task": task.to_dict(), **about}
    contents = {
        MODEL_FILE: model_bytes(weights, description),
        "config.yaml": yaml.safe_dump(settings, sort_keys=False).encode(),
    }
    _write_folder(output.resolve(), contents)
    return about["license"]


def _read_checkpoint(path: Path) -> Checkpoint:
    if not is_zipfile(path):
        raise ShardwiseError(f"{path} {'is not a whole .npz file' if path.exists() else 'does not exist'}.")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, BadZipFile, zlib.error) as error:
        raise ShardwiseError(f"{path} cannot be read as a GraphCast checkpoint: {error}") from error


def _value(checkpoint: Checkpoint, key: str, kinds: str) -> Any:
    """Return the single value under `key`, which must be of one of NumPy's `kinds`."""
    if key not in checkpoint or checkpoint[key].size != 1 or checkpoint[key].dtype.kind not in kinds:
        raise ShardwiseError(f"The checkpoint has no valid {key}, so it is not a GraphCast in DeepMind's layout.")
    return checkpoint[key].item()


def _model_config(checkpoint: Checkpoint) -> GraphCastConfig:
    settings = {}
    for field in fields(GraphCastConfig):
        key = f"model_config:{field.name}"
        if key in checkpoint or field.default is not None:  # an unset option is absent
            settings[field.name] = _value(checkpoint, key, "iu" if field.type is int else "iuf")
    return GraphCastConfig(**settings)


def _task(checkpoint: Checkpoint, stats: Path) -> WeatherTask:
    def entries(name: str, kinds: str) -> list[Any]:
        keys = [key for key in checkpoint if key.startswith(f"task_config:{name}:")]
        return [_value(checkpoint, f"task_config:{name}:{index}", kinds) for index in range(len(keys))]

    inputs, targets, forcings = (sorted(entries(f"{role}_variables", "U")) for role in ("input", "target", "forcing"))
    levels = entries("pressure_levels", "iu")
    if (duration := _value(checkpoint, "task_config:input_duration", "U")) != _INPUT_DURATION:
        raise ShardwiseError(f"The checkpoint's input_duration is {duration}; only {_INPUT_DURATION} is supported.")
    if not inputs or not targets or levels != sorted(levels):
        raise ShardwiseError("The checkpoint's task_config needs inputs, targets, and pressure levels that ascend.")
    if unknown := sorted({*forcings} - {*FORCINGS}):
        raise ShardwiseError(f"The checkpoint's forcings {unknown} cannot be computed; only {list(FORCINGS)} can.")
    names = sorted({*inputs, *targets, *forcings})
    mean, atmospheric = _read_statistic(stats, "mean", names, levels)
    return WeatherTask(
        input_variables=inputs,
        target_variables=targets,
        forcing_variables=forcings,
        atmospheric_variables=atmospheric,
        levels=levels,
        step_hours=_STEP_HOURS,
        mean=mean,
        stddev=_read_statistic(stats, "stddev", names, levels)[0],
        diffs_stddev=_read_statistic(stats, "diffs_stddev", sorted({*inputs} & {*targets}), levels)[0],
        attributes={name: describe(name, {}) for name in names if name not in PROGRESS},
        radiation_from_data=True,
    )


def _read_statistic(folder: Path, kind: str, names: list[str], levels: list[int]) -> tuple[Statistic, list[str]]:
    """Return a statistic's values, and which of `names` have levels."""
    path = folder / f"{kind}_by_level.nc"
    if not path.is_file():
        raise ShardwiseError(f"--stats {folder} has no {path.name}. It is among the stats beside DeepMind's params.")
    stored = xr.load_dataset(path, engine="netcdf4")
    missing = [name for name in names if name not in stored]
    missing += [f"level {level}" for level in levels if level not in np.asarray(stored.get("level", []))]
    if missing:
        raise ShardwiseError(f"{path} lacks {', '.join(missing)}, which the checkpoint needs.")
    values = {name: stored.sel(level=levels)[name].values.ravel() for name in names}
    for name, numbers in values.items():
        if not np.isfinite(numbers).all() or (kind != "mean" and (numbers <= 0).any()):
            raise ShardwiseError(f"{path} has unusable values for {name}: {numbers.tolist()}.")
    return {name: values[name].tolist() for name in names}, [name for name in names if "level" in stored[name].dims]


def _write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write a folder whole or not at all. The rename fails if another job has filled it meanwhile."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as staging:
        draft = Path(staging, "run")
        draft.mkdir()
        for name, content in contents.items():
            (draft / name).write_bytes(content)
            flush_to_disk(draft / name)
        draft.rename(folder)
    flush_to_disk(folder.parent)
