"""Reads a DeepSpeed config, and holds it to what keeps the result the same."""

import json
from pathlib import Path
from typing import Any

from shardwise.backends.claims import Claims
from shardwise.backends.launcher import Launcher
from shardwise.backends.precision import DTYPES
from shardwise.errors import ShardwiseError

_SHARED_SETTINGS = {
    "train_batch_size": "the batch size",
    "train_micro_batch_size_per_gpu": "the micro-batch size",
    "gradient_accumulation_steps": "accumulation",
    "gradient_clipping": "clipping (0 is off)",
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
            claims.add("precision", name, f"{name}.enabled in {path}")
    if (wanted := claims.value("precision")) in DTYPES and enabled[wanted] is False:
        claims.add("precision", "false", f"{wanted}.enabled in {path}")


def _locate(file: Path, launcher_file: Path | None) -> Path:
    """Launchers look in the working folder alone. Looking near their YAML too lets a job start from anywhere."""
    near = list(launcher_file.resolve().parents)[:2] if launcher_file else []
    for folder in (Path.cwd(), *near):
        if (path := folder / file.expanduser()).is_file():
            return path.resolve()
    raise ShardwiseError(f"The DeepSpeed config {file} does not exist.")


def _read_json(path: Path) -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it must hold one JSON object")
        DeepSpeedZeroConfig(**config.get("zero_optimization", {}))
    except (ValueError, TypeError) as error:
        raise ShardwiseError(f"{path} is not a valid DeepSpeed config: {error}") from error
    return config
