"""Checks that ranks on several machines share their settings and run folder, and notices when a machine is lost."""

import logging
import os
import secrets
import selectors
import socket
import threading
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardwise.distributed import process_group
from shardwise.distributed.collectives import from_each_rank, on_main_rank, rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import local_rank, machine_name, several_machines
from shardwise.run.experiment import first_difference, flatten
from shardwise.run.stopping import abandon, lost_contact

# Each machine may keep its own copy of a file anywhere: contents are compared, through the backend and the identity.
_OWN_TO_A_MACHINE = {"data.path", "data.download", "data.workers", "deepspeed_config", "time_limit"}
_SECONDS_FOR_A_FILE_TO_APPEAR = 30
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}  # lost after 35 seconds of silence
_SECONDS_TO_CONNECT = 60
_SECONDS_TO_FAIL_UNAIDED = 10

logger = logging.getLogger(__name__)


def check_same(what: str, values: dict[str, Any]) -> None:
    """Refuse on all ranks if `values` differ between them, and name the first rank that differs from rank 0."""
    if not several_machines():
        return
    own = {key: value for key, value in flatten(values) if key not in _OWN_TO_A_MACHINE}
    first = on_main_rank(lambda: own)
    pairs = ((key, first.get(key, "absent"), own.get(key, "absent")) for key in first | own)
    shown = (first_difference(*pair) for pair in pairs if pair[1] != pair[2])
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
    """Create the file, and return the folders that had to be made, innermost first."""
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


class Keepalive:
    """TCP connections from rank 0 to the others, which end the job when a machine dies or is cut off.

    All ranks create it together. On one machine it does nothing.
    """

    def __init__(self) -> None:
        self._peers: dict[socket.socket, str] = {}
        self._released = False
        if not several_machines() or not process_group.address:
            return
        try:
            self._connect(process_group.address)
        except OSError as error:
            raise ShardwiseError(
                f"Rank {rank()} and another machine cannot connect: {error}. Ranks need all TCP ports between them."
            ) from error
        for connection in self._peers:
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        threading.Thread(target=self._watch, name="keepalive", daemon=True).start()

    def release(self) -> None:
        """Tell the peers that this rank may now exit. Otherwise its exit ends them."""
        self._released = True
        for connection in self._peers:
            with suppress(OSError):
                connection.send(b".")

    def _connect(self, address: str) -> None:
        names = from_each_rank(this_rank())
        if rank():
            connection = socket.create_connection(on_main_rank(lambda: ("", 0)), _SECONDS_TO_CONNECT)
            connection.sendall(rank().to_bytes(4))
            self._peers[connection] = names[0]
            return
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family, backlog=ranks()) as server:
            server.settimeout(_SECONDS_TO_CONNECT)
            on_main_rank(lambda: server.getsockname()[:2])
            for _ in names[1:]:
                connection = server.accept()[0]
                self._peers[connection] = names[int.from_bytes(connection.recv(4, socket.MSG_WAITALL))]

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for connection in self._peers:
                selector.register(connection, selectors.EVENT_READ, connection)
            while selector.get_map():
                connection = selector.select()[0][0].data
                selector.unregister(connection)
                with suppress(OSError):
                    if connection.recv(1):
                        continue
                time.sleep(_SECONDS_TO_FAIL_UNAIDED)
                if self._released:
                    return
                if not local_rank():
                    logger.error(lost_contact(self._peers[connection]))
                abandon()
