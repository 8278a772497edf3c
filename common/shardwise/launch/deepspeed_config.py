"""Reads a DeepSpeed config, and refuses or leaves out the settings that would change the result."""

import logging
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import Launcher
from shardwise.launch.settings import (
    ACCUMULATION,
    BATCH,
    CLIPPING,
    DTYPES,
    MICRO_BATCH,
    PRECISION,
    STAGES,
    AgreedSettings,
)
from shardwise.utils.documents import parse_json

logger = logging.getLogger(__name__)

# torch's GradScaler works like this, so fp16 skips the same steps on every backend.
LOSS_SCALING = {"initial_scale_power": 16, "loss_scale_window": 2000, "hysteresis": 1}

_ZERO = "zero_optimization"
_SHARED_SETTINGS = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": MICRO_BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": CLIPPING,
}
_OFFLOADS = ("offload_optimizer", "offload_param")
_BUCKETS, _BUCKET_SIZE = ("reduce_bucket_size", "allgather_bucket_size"), 50_000_000
_OLDER_NAMES = {
    "bfloat16": "bf16",
    "cpu_offload_params": "cpu_offload_param",
    "stage3_gather_fp16_weights_on_model_save": "gather_16bit_weights_on_model_save",
}
# The ZeRO settings that reach DeepSpeed. They change speed and memory alone. round_robin_gradients is not one:
# DeepSpeed then reports parameters in the wrong places of its partitions, which would scramble every checkpoint.
_TUNING = {
    *("stage", *_BUCKETS, *_OFFLOADS, "device", "pin_memory", "contiguous_gradients", "overlap_comm"),
    *("reduce_scatter", "allgather_partitions", "use_multi_rank_bucket_allreduce"),
    *("sub_group_size", "prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save"),
    *("use_all_reduce_for_fetch_params", "allgather_sequential", "memory_efficient_linear"),
}
_CHANGES_THE_RESULT = {
    *("optimizer", "scheduler", "torch_autocast", "amp", "data_types", "communication_data_type"),
    *("gradient_predivide_factor", "prescale_gradients", "gradient_allreduce_op", "sparse_gradients"),
    *("compression_training", "quantize_training", "weight_quantization", "progressive_layer_drop"),
    *("curriculum_learning", "data_efficiency", "elasticity", "zenflow", "reflow"),
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"),
}
# What every run does anyway. Any other top-level key is off when it is false.
_AS_ALWAYS = {"zero_allow_untested_optimizer": True, "gradient_predivide_factor": 1}


def read_deepspeed_config(file: Path | None, launcher: Launcher, settings: AgreedSettings) -> dict[str, Any]:
    """Read the config of `--deepspeed_config` or the launcher's YAML, else plain ZeRO-1, and add to `settings`."""
    if file:
        settings.add("the DeepSpeed config", _locate(file, None), "--deepspeed_config")
    if stated := launcher.stated("deepspeed_config_file"):
        settings.add("the DeepSpeed config", _locate(Path(stated[0]), launcher.config_file), stated[1])
    path = settings.value("the DeepSpeed config")
    config, unused = _read_json(path) if path else ({_ZERO: {}}, [])
    zero, origin = config[_ZERO], path or launcher.config_file

    settings.add("the ZeRO stage", zero.get("stage"), f"{_ZERO}.stage in {path}")
    if stated := launcher.stated("zero_stage"):
        settings.add("the ZeRO stage", *stated)
    zero["stage"] = 1 if settings.value("the ZeRO stage") is None else settings.value("the ZeRO stage")
    if zero["stage"] not in (1, 2, 3):
        raise ShardwiseError(f"{origin}: the ZeRO stage must be 1, 2 or 3. To shard nothing, use ddp.yaml.")

    for section in _OFFLOADS:
        settings.add(section, zero.get(section, {}).get("device"), f"{_ZERO}.{section} in {path}")
        if stated := launcher.stated(f"{section}_device"):
            settings.add(section, *stated)
        if settings.value(section) == "cpu":
            zero[section] = zero.get(section, {}) | {"device": "cpu"}
        elif settings.value(section) in (None, "none"):
            zero.pop(section, None)
        else:
            raise ShardwiseError(f"{origin}: {section} can go to the cpu only, not to {settings.value(section)}.")

    if "pipeline" in config:
        if zero["stage"] != 1:
            raise ShardwiseError(f"{path}: a pipeline works with ZeRO stage 1 only.")
        settings.add(STAGES, config["pipeline"].get("stages"), f"pipeline.stages in {path}")
    if "offload_param" in zero and zero["stage"] != 3:
        raise ShardwiseError(f"{origin}: offload_param needs ZeRO stage 3, and would be ignored.")

    for key, setting in _SHARED_SETTINGS.items():
        settings.add(setting, config.pop(key, None), f"{key} in {path}")
    _add_precision(config, path, settings)
    off = tuple(f"{name}." for name in DTYPES if name != settings.value(PRECISION))
    if unused := [key for key in unused if not key.startswith(off)]:
        logger.warning("%s: these settings have no effect here, and are left out: %s.", path, ", ".join(unused))
    return config


def _add_precision(config: dict[str, Any], path: Path | None, settings: AgreedSettings) -> None:
    enabled = {name: config.get(name, {}).get("enabled") for name in DTYPES}
    for name in DTYPES:
        if enabled[name] is True:
            settings.add(PRECISION, name, f"{name}.enabled in {path}")
    if (wanted := settings.value(PRECISION)) in DTYPES and enabled[wanted] is False:
        settings.add(PRECISION, "false", f"{wanted}.enabled in {path}")


def _locate(file: Path, launcher_file: Path | None) -> Path:
    """Launchers look in the working folder alone. Looking near their YAML too lets a job start from anywhere."""
    near = list(launcher_file.resolve().parents)[:2] if launcher_file else []
    for folder in (Path.cwd(), *near):
        if (path := folder / file.expanduser()).is_file():
            return path.resolve()
    raise ShardwiseError(f"The DeepSpeed config {file} does not exist.")


def _read_json(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that are followed, each in one spelling, and the names of the others."""
    from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config

    config: dict[str, Any] = {}
    unused: list[str] = []
    try:
        given = _stated(parse_json(path.read_bytes(), object_pairs_hook=dict_raise_error_on_duplicate_keys), "it")
        for key, value in given.items():
            if key == _ZERO:
                config[key] = _zero_section(value, unused)
            elif key in DTYPES:
                model = DeepSpeedFP16Config if key == "fp16" else DeepSpeedBF16Config
                if not isinstance(_stated(value, key).get("enabled", True), bool):
                    raise ValueError(f'{key}.enabled must be true, false or "auto"')
                config[key] = _section(value, key, model, {"enabled"}, unused)
            elif key == "pipeline":
                section = _stated(value, key)
                config[key] = (
                    {"stages": _count(section.pop("stages"), "pipeline.stages")} if "stages" in section else {}
                )
                for name in section:
                    _leave_out(name, "pipeline.", ["stages"], unused)
            elif key in _SHARED_SETTINGS:
                is_norm = key == "gradient_clipping" and type(value) in (int, float)
                config[key] = value if is_norm else _count(value, key)
            elif value != _AS_ALWAYS.get(key, False) and not (
                isinstance(value, dict) and value.get("enabled") is False
            ):
                _leave_out(key, "", [_ZERO, "pipeline", *DTYPES, *_SHARED_SETTINGS, *_CHANGES_THE_RESULT], unused)
    except (ValueError, OSError) as error:
        raise ShardwiseError(f"The DeepSpeed config {path} cannot be used: {error}") from error
    return {_ZERO: {"stage": 0}} | config, unused


def _zero_section(given: Any, unused: list[str]) -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from deepspeed.runtime.zero.offload_config import (
        DeepSpeedZeroOffloadOptimizerConfig,
        DeepSpeedZeroOffloadParamConfig,
    )

    given = {"stage": int(given)} if isinstance(given, bool) else given
    zero, offloads = _stated(given, _ZERO), {}
    # "auto" is a size from a transformer's width, and DeepSpeed's own default takes 2 GB.
    zero |= {key: _BUCKET_SIZE for key in _BUCKETS if given.get(key) in ("auto", 0)}
    pinned = zero.pop("cpu_offload_use_pin_memory", None)
    for key, switch, model in (
        ("offload_optimizer", "cpu_offload", DeepSpeedZeroOffloadOptimizerConfig),
        ("offload_param", "cpu_offload_param", DeepSpeedZeroOffloadParamConfig),
    ):
        section = _stated(zero.pop(key, {}), f"{_ZERO}.{key}")
        if not isinstance(on := zero.pop(switch, False), bool):
            raise ValueError(f'{_ZERO}.{switch} must be true, false or "auto"')
        if on and section.setdefault("device", "cpu") != "cpu":
            raise ValueError(f"{_ZERO}.{switch} contradicts {key}.device")
        offloads[key] = _section({"pin_memory": pinned} | section, f"{_ZERO}.{key}", model, _TUNING, unused)
    for key in sorted(zero.keys() & {"zenflow", "reflow"}):
        _leave_out(key, f"{_ZERO}.", [], unused)
    stage = {} if "stage" in given else {"stage": 0}
    return stage | _section(zero, _ZERO, DeepSpeedZeroConfig, _TUNING, unused) | offloads


def _section(given: Any, name: str, model: Any, followed: Collection[str], unused: list[str]) -> dict[str, Any]:
    """Check a section with DeepSpeed's model of it, and return the settings that are followed."""
    from pydantic import ValidationError

    fields, kept = model.model_fields, {}
    aliases = {field.alias: key for key, field in fields.items() if field.alias}
    for key, value in _stated(given, name, aliases).items():
        if key not in fields:
            similar = get_close_matches(key, [*fields, *aliases], n=1)
            hint = f"where {similar[0]} must be meant" if similar else "which DeepSpeed does not know"
            raise ValueError(f"it has {name}.{key}, {hint}")
        if key in followed:
            try:
                kept[fields[key].alias or key] = getattr(model(**{key: value}), key)
            except ValidationError as error:
                raise ValueError(f"{name}.{key} is {value!r}. {error.errors()[0]['msg']}") from error
        elif value != LOSS_SCALING.get(key, fields[key].default):
            _leave_out(key, f"{name}.", [], unused)
    return kept


def _stated(section: Any, name: str, aliases: Mapping[str, str] = {}) -> dict[str, Any]:
    """Return an object's entries under their present names, without those that are "auto" or null."""
    if not isinstance(section, dict):
        raise ValueError(f"{name} must be a JSON object")
    stated: dict[str, Any] = {}
    for key, value in section.items():
        present = aliases.get(key) or _OLDER_NAMES.get(key) or key
        if value not in ("auto", None) and stated.setdefault(present, value) != value:
            raise ValueError(f"{name} has {present} in two spellings, with different values")
    return stated


def _leave_out(key: str, prefix: str, known: Collection[str], unused: list[str]) -> None:
    """Note a setting that is not followed, or refuse it if the run would then not be what was asked for."""
    if key in _CHANGES_THE_RESULT:
        raise ValueError(f'remove "{prefix}{key}". It would make this backend train something else.')
    if similar := get_close_matches(key, known, n=1, cutoff=0.85):
        raise ValueError(f"it has {prefix}{key}, where {similar[0]} must be meant")
    if not prefix and key in {*_TUNING, "cpu_offload", "cpu_offload_param"}:
        raise ValueError(f"{key} belongs inside {_ZERO}")
    unused.append(prefix + key)


def _count(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f'{name} must be a positive number or "auto"')
    return value
