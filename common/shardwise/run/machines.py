"""What ranks on several machines must have in common, checked before they train."""

import os
import secrets
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardwise.backends.launcher import machine_name, several_machines
from shardwise.collectives import from_each_rank, on_main_rank, rank
from shardwise.errors import ShardwiseError
from shardwise.run.settings import flatten, pinpoint

# Each machine may keep its own copy of a file anywhere: contents are compared, through the backend and the identity.
_OWN_TO_A_MACHINE = {"data.path", "data.download", "data.workers", "deepspeed_config", "time_limit"}
_SECONDS_FOR_A_FILE_TO_APPEAR = 30


def check_same(what: str, values: dict[str, Any]) -> None:
    """Refuse on all ranks, naming what the first rank that differs has in place of rank 0's."""
    if not several_machines():
        return
    own = {key: value for key, value in flatten(values) if key not in _OWN_TO_A_MACHINE}
    first = on_main_rank(lambda: own)
    pairs = ((key, first.get(key, "absent"), own.get(key, "absent")) for key in first | own)
    shown = (pinpoint(*pair) for pair in pairs if pair[1] != pair[2])
    differences = "; ".join(f"{key} is {theirs} on rank 0 and {ours} on {this_rank()}" for key, theirs, ours in shown)
    if found := _first_complaint(differences):
        raise ShardwiseError(f"The machines have different {what}: {found}. Give all of them the same.")


def check_shared(folder: Path) -> None:
    """Refuse unless every rank sees a file that rank 0 puts in `folder`. A refusal leaves nothing behind."""
    if not several_machines():
        return
    probe = folder / on_main_rank(lambda: f".shared-{secrets.token_hex(8)}")
    created = on_main_rank(lambda: _put(probe))
    complaint = "" if _appears(probe) else f"{this_rank()} does not see rank 0's files in {folder.absolute()}"
    if not complaint and not os.access(folder, os.W_OK):
        complaint = f"{this_rank()} may not write to {folder.absolute()}"
    found = _first_complaint(complaint)
    on_main_rank(lambda: _remove(probe, created if found else []))
    if found:
        raise ShardwiseError(
            f"The run folder must be shared, since each rank saves its own part of a checkpoint, but {found}. "
            "Give --output a folder on a file system that all machines mount."
        )


def this_rank() -> str:
    return f"rank {rank()} ({machine_name()})"


def _first_complaint(own: str) -> str:
    return next(filter(None, from_each_rank(own)), "")


def _put(probe: Path) -> list[Path]:
    """Returns the folders that had to be made, innermost first."""
    missing = list(takewhile(lambda folder: not folder.exists(), probe.parents))
    probe.parent.mkdir(parents=True, exist_ok=True)
    probe.touch()
    return missing


def _remove(probe: Path, folders: list[Path]) -> None:
    probe.unlink()
    with suppress(OSError):  # another job has begun to use one
        for folder in folders:
            folder.rmdir()


def _appears(probe: Path) -> bool:
    deadline = time.monotonic() + float(os.environ.get("SHARDWISE_FOLDER_TIMEOUT") or _SECONDS_FOR_A_FILE_TO_APPEAR)
    while not os.access(probe, os.F_OK):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        for folder in reversed(probe.parents):  # NFS remembers that a name was missing until its folder is opened
            with suppress(OSError):
                os.scandir(folder).close()
    return True
