"""Starts the process group where Accelerate's way would not do, and finds the address that other machines reach."""

import ipaddress
import os
import socket
import sys
import time

import psutil
import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from shardwise.distributed.collectives import ranks
from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import several_machines

_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}

address: str | None = None
"""Where the other machines reach this one, once ranks on several have joined."""


def check_library(library: str | None, on_cpu: bool) -> None:
    """Refuse a --communication library that does not serve this device."""
    device = _device(on_cpu)
    if library not in (None, "gloo", _LIBRARIES[device]):
        raise ShardwiseError(
            f"--communication {library} cannot serve ranks on {device}. They use {_LIBRARIES[device]}."
        )


def join_ranks(library: str | None, on_cpu: bool) -> None:
    """Start the process group after a restart, with a chosen library or on several machines. Else Accelerate does.

    torchrun keeps its store across restarts, so each attempt gets a prefix, or it would read dead ranks' addresses.
    """
    global address
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if dist.is_initialized() or not (restarted or library or several_machines()):
        return
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt{_agree_on_attempt(store, rank, ranks)}", store)
    if several_machines():
        address = own_address(store, rank, ranks)
        choose_gloo_interface(address)
    device = _device(on_cpu)
    libraries = "gloo" if on_cpu or library == "gloo" else f"cpu:gloo,{device}:{_LIBRARIES[device]}"
    dist.init_process_group(libraries, store=store, rank=rank, world_size=ranks)


def can_share_memory() -> bool:
    return sys.platform == "linux" and ranks() > 1 and not several_machines()


def _agree_on_attempt(store: dist.Store, rank: int, ranks: int) -> int:
    """Return the attempt's number, which rank 0 chooses: each machine's torchrun counts only its own failures.

    The others ask with a ticket that no earlier rank has had, so that they cannot read an old answer.
    """
    if rank:
        attempt = int(store.get(f"shardwise/answer/{store.add('shardwise/tickets', 1)}"))
        store.add(f"shardwise/joined/{attempt}", 1)
        return attempt
    attempt, answered = store.add("shardwise/attempts", 1), 0
    deadline = time.monotonic() + default_pg_timeout.total_seconds()
    while (joined := 1 + store.add(f"shardwise/joined/{attempt}", 0)) < ranks:
        if time.monotonic() > deadline:
            raise ShardwiseError(f"Only {joined} of {ranks} ranks have joined. See the other machines' output.")
        while answered < store.add("shardwise/tickets", 0):
            answered += 1
            store.set(f"shardwise/answer/{answered}", str(attempt))
        time.sleep(0.02)
    return attempt


def _device(on_cpu: bool) -> str:
    return "cpu" if on_cpu else "cuda" if torch.cuda.is_available() else "xpu"


def address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    failure = None
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((host, 9))
                return probe.getsockname()[0]
        except OSError as error:
            failure = failure or error
    raise ShardwiseError(f"This machine cannot reach {host}: {failure}. Give the first machine's address.")


def own_address(store: dist.Store, rank: int, ranks: int) -> str:
    """Return the address at which the other machines reach this one.

    The first machine may know its own name as loopback. It then takes the route to a rank that does not.
    """
    own = address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    if not _is_loopback(own):
        return own
    others = (store.get(f"address/{other}").decode() for other in range(ranks))
    return next((address_towards(other) for other in others if not _is_loopback(other)), own)


def choose_gloo_interface(address: str) -> None:
    """Make gloo listen at `address`. It would use what the host name resolves to, which is often loopback."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
