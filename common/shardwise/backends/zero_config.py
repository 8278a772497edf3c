"""Reads a DeepSpeed config, and holds it to what keeps the result the same."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardwise.backends.claims import ACCUMULATION, BATCH, CLIPPING, MICRO_BATCH, PRECISION, STAGES, Claims
from shardwise.backends.launcher import Launcher
from shardwise.backends.precision import DTYPES
from shardwise.errors import ShardwiseError

_SHARED_SETTINGS = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": MICRO_BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": CLIPPING,
}
_INLINE_OFFLOADS = {"offload_optimizer_device": "offload_optimizer", "offload_param_device": "offload_param"}


def read_deepspeed_config(file: Path | None, launcher: Launcher, claims: Claims) -> dict[str, Any]:
    """The config from `--deepspeed_config`, from the launcher's YAML, or plain ZeRO-1; its claims go to `claims`."""
    if file:
        claims.add("the DeepSpeed config", _locate(file, None), "--deepspeed_config")
    if stated := launcher.stated("deepspeed_config_file"):
        claims.add("the DeepSpeed config", _locate(Path(stated[0]), launcher.config_file), stated[1])
    path = claims.value("the DeepSpeed config")
    config = _read_json(path) if path else {}
    zero = config.setdefault("zero_optimization", {})
    origin = path or launcher.config_file

    claims.add("the ZeRO stage", zero.get("stage", 0 if path else None), f"zero_optimization.stage in {path}")
    if stated := launcher.stated("zero_stage"):
        claims.add("the ZeRO stage", *stated)
    zero["stage"] = 1 if claims.value("the ZeRO stage") is None else claims.value("the ZeRO stage")
    if zero["stage"] not in (1, 2, 3):
        raise ShardwiseError(f"{origin}: the ZeRO stage must be 1, 2 or 3. To shard nothing, use ddp.yaml.")

    for inline, section in _INLINE_OFFLOADS.items():
        claims.add(section, zero.get(section, {}).get("device"), f"zero_optimization.{section} in {path}")
        if stated := launcher.stated(inline):
            claims.add(section, *stated)
        if claims.value(section) == "cpu":
            zero[section] = zero.get(section, {}) | {"device": "cpu"}
        elif claims.value(section) in (None, "none"):
            zero.pop(section, None)
        else:
            raise ShardwiseError(f"{origin}: {section} can go to the cpu only, not to {claims.value(section)}.")

    if "pipeline" in config:
        if zero["stage"] != 1:
            raise ShardwiseError(f"{path}: a pipeline works with ZeRO stage 1 only.")
        claims.add(STAGES, config["pipeline"].get("stages"), f"pipeline.stages in {path}")
    if "offload_param" in zero and zero["stage"] != 3:
        raise ShardwiseError(f"{origin}: offload_param needs ZeRO stage 3, and would be ignored.")

    for section in ("optimizer", "scheduler", "torch_autocast"):
        if section in config:
            raise ShardwiseError(f'{path}: remove "{section}". It would make this backend train something else.')
    for key, setting in _SHARED_SETTINGS.items():
        claims.add(setting, config.pop(key, None), f"{key} in {path}")
    _claim_precision(config, path, claims)
    return config


def _claim_precision(config: dict[str, Any], path: Path | None, claims: Claims) -> None:
    enabled = {name: config.get(name, {}).get("enabled", "auto") for name in DTYPES}
    for name in DTYPES:
        if enabled[name] is True:
            claims.add(PRECISION, name, f"{name}.enabled in {path}")
    if (wanted := claims.value(PRECISION)) in DTYPES and enabled[wanted] is False:
        claims.add(PRECISION, "false", f"{wanted}.enabled in {path}")


def _locate(file: Path, launcher_file: Path | None) -> Path:
    """Launchers look in the working folder alone. Looking near their YAML too lets a job start from anywhere."""
    near = list(launcher_file.resolve().parents)[:2] if launcher_file else []
    for folder in (Path.cwd(), *near):
        if (path := folder / file.expanduser()).is_file():
            return path.resolve()
    raise ShardwiseError(f"The DeepSpeed config {file} does not exist.")


def _read_json(path: Path) -> dict[str, Any]:
    from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    try:
        config = json.loads(path.read_bytes(), object_pairs_hook=dict_raise_error_on_duplicate_keys)
        if not isinstance(config, dict):
            raise ValueError("it must hold one JSON object")
        for key, value in config.items():
            _check_entry(key, value)
        DeepSpeedZeroConfig(**config.get("zero_optimization", {}))
    except (ValueError, TypeError) as error:
        raise ShardwiseError(f"{path} is not a valid DeepSpeed config: {error}") from error
    return config


def _check_entry(key: str, value: Any) -> None:
    """DeepSpeed passes over a top-level key that it does not know."""
    sections = ("zero_optimization", "pipeline", *DTYPES)
    if key in sections:
        if not isinstance(value, dict):
            raise ValueError(f"{key} must be an object")
        _check_section(key, value)
    elif key == "bfloat16":  # DeepSpeed's older name, which the claims on precision would miss
        raise ValueError("it has bfloat16: call that section bf16")
    elif key in _SHARED_SETTINGS:
        is_count = type(value) is int and value > 0
        if not (value == "auto" or is_count or (key == "gradient_clipping" and type(value) in (int, float))):
            raise ValueError(f'{key} must be a positive number or "auto"')
    elif similar := get_close_matches(key, [*sections, *_SHARED_SETTINGS], cutoff=0.85):
        raise ValueError(f"it has {key}, where {similar[0]} must be meant")


def _check_section(name: str, section: dict[str, Any]) -> None:
    """A switch that is misspelt or in quotes would count as unset, and the run would go without it."""
    if name == "zero_optimization":  # DeepSpeed checks this one
        return
    switch = "stages" if name == "pipeline" else "enabled"
    if misspelt := get_close_matches(switch, section.keys() - {switch}, cutoff=0.8):
        raise ValueError(f"it has {name}.{misspelt[0]}, where {switch} must be meant")
    value = section.get(switch, "auto")
    if name == "pipeline" and not (value == "auto" or (type(value) is int and value > 0)):
        raise ValueError('pipeline.stages must be a positive number or "auto"')
    if name != "pipeline" and not (value == "auto" or isinstance(value, bool)):
        raise ValueError(f'{name}.enabled must be true, false or "auto"')
