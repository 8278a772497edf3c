"""The address at which the other machines can reach this one."""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from shardwise.errors import ShardwiseError


def address_towards(host: str) -> str:
    """This machine's end of the route to `host`. Connecting a UDP socket sends nothing."""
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
    """The first machine may know its own name as loopback. It then takes the route to a rank that does not."""
    own = address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    if not _is_loopback(own):
        return own
    others = (store.get(f"address/{other}").decode() for other in range(ranks))
    return next((address_towards(other) for other in others if not _is_loopback(other)), own)


def choose_gloo_interface(address: str) -> None:
    """gloo listens where the host name resolves to, which is loopback on many machines."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
