"""Copies the recipes and config files out of the installed package."""

import shutil
from pathlib import Path

from shardwise.errors import ShardwiseError

STARTER = Path(__file__).parents[1] / "starter"


def copy_starter_files(folder: Path) -> None:
    """Add the files that `folder` lacks. If the user has changed any, nothing is written."""
    sources = {
        folder / source.relative_to(STARTER): source
        for part in STARTER.iterdir()
        for source in part.rglob("*")
        if source.suffix in (".py", ".yaml", ".json", ".sbatch") or source.name == "hostfile"
    }
    changed = [
        str(copy) for copy, source in sources.items() if copy.exists() and copy.read_bytes() != source.read_bytes()
    ]
    if changed:
        raise ShardwiseError(f"These files would be overwritten, so nothing was copied: {', '.join(sorted(changed))}")
    for copy, source in sources.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
    if not (shortcut := folder / "fsdp.yaml").exists():
        shortcut.symlink_to("accelerate_configs/fsdp.yaml")
