"""The version of what a run stores, and the migration of what earlier releases stored."""

import re
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError

FORMAT = 2


def check_format(stored: dict[str, Any], source: object) -> None:
    """Refuse a record that a newer release wrote."""
    if isinstance(found := stored.get("format"), int | float) and found > FORMAT:
        raise ShardwiseError(f"{source} has format {found}, which needs a newer Shardwise.")


def migrate(about: dict[str, Any], source: object) -> dict[str, Any]:
    """Bring a run.json, or a model file's description, up to date. `format` stays, and says who wrote it."""
    check_format(about, source)
    return _shift_odd_tfno(about) if about.get("format") == 1 else about


def _shift_odd_tfno(about: dict[str, Any]) -> dict[str, Any]:
    """Set `frequency_shift` for a format 1 TFNO that trained on an odd grid, where its frequencies were one lower."""
    config = about.get("config") or {}
    sections = {name: section for name, section in config.items() if isinstance(section, dict)}
    for name, model in sections.items():
        is_tfno = {"n_modes", "channel_mlp_expansion", "domain_padding"} <= model.keys()
        if not is_tfno or model.get("frequency_shift") or not (shifted_modes := model["n_modes"][:-1]):
            continue
        size = _darcy_resolution(about, next((data for data in sections.values() if "train_resolution" in data), {}))
        if size and size % 2 == 0:
            continue
        padding = model["domain_padding"] or 0
        shares = padding if isinstance(padding, list) else [padding] * len(shifted_modes)
        # On an odd grid below an even n_modes, each weight also sat one place off, which only odd_grids repeats.
        only_shifted = size and all(
            count % 2 or count < size + 2 * round(share * size)
            for count, share in zip(shifted_modes, shares, strict=False)
        )
        config = config | {name: model | {"frequency_shift": "always" if only_shifted else "odd_grids"}}
        about = about | {"config": config}
    return about


def _darcy_resolution(about: dict[str, Any], data: dict[str, Any]) -> int | None:
    """Return the side of the grid that a run trained on, if known. Only Darcy's grids are sure to be square."""
    if generated := re.search(r"generated-v1-\dd-train\d+at(\d+)-", str(about.get("identity"))):
        return int(generated[1])
    if not data or data["train_resolution"]:
        return data.get("train_resolution")
    validated = {int(found[1]) for name in about.get("metrics") or {} if (found := re.match(r"val/.*_(\d+)$", name))}
    if len(validated) == 1:
        return validated.pop()
    if not data.get("path"):
        return 16 if "generated_train_samples" in data else None
    names = (file.stem.removeprefix("darcy_train_") for file in Path(data["path"]).glob("darcy_train_[1-9]*.pt"))
    return min((int(name) for name in names if name.isdecimal()), default=None)
