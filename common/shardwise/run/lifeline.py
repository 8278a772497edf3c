"""Ends a job that has lost a machine.

A machine that loses power or its link closes no connection, so gloo and NCCL would wait out their long time-outs.
Each rank keeps an idle connection to rank 0, which the kernels probe. Unlike a heartbeat, it is not fooled by a rank
that is merely busy.
"""

import logging
import selectors
import socket
import threading
import time
from contextlib import suppress

from shardwise.backends import process_group
from shardwise.backends.launcher import local_rank, several_machines
from shardwise.collectives import from_each_rank, on_main_rank, rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.run.machines import this_rank
from shardwise.run.stopping import abandon, lost_contact

_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}  # lost after 35 seconds of silence
_SECONDS_TO_CONNECT = 60
_SECONDS_TO_FAIL_UNAIDED = 10

logger = logging.getLogger(__name__)


class Lifeline:
    """All ranks make one together. On one machine it does nothing."""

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
        threading.Thread(target=self._watch, name="lifeline", daemon=True).start()

    def release(self) -> None:
        """Say that this rank may now exit. Without it, its exit ends the others."""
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
