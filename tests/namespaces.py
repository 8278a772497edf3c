"""Two machines on this one: network namespaces joined by a veth pair, or else loopback, with a warning."""

import secrets
import socket
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
DEVICE = "veth0"


@dataclass(frozen=True)
class Node:
    number: int
    address: str = "127.0.0.1"
    namespace: str | None = None

    def command(self, *words):
        return [*(["ip", "netns", "exec", self.namespace] if self.namespace else []), *map(str, words)]

    def run(self, *words):
        return _run(*self.command(*words))


def _run(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


@contextmanager
def two_nodes():
    name = f"shardwise-{secrets.token_hex(4)}"
    nodes = [Node(number, f"10.77.0.{number + 1}", f"{name}-{number}") for number in range(2)]
    with ExitStack() as cleanup:
        try:
            for node in nodes:
                _run("ip", "netns", "add", node.namespace)
                cleanup.callback(_run, "ip", "netns", "delete", node.namespace)  # the veth pair goes with it
            nodes[0].run("ip", "link", "add", DEVICE, "type", "veth", "peer", DEVICE, "netns", nodes[1].namespace)
            for node in nodes:
                node.run("ip", "address", "add", f"{node.address}/24", "dev", DEVICE)
                for device in ("lo", DEVICE):
                    node.run("ip", "link", "set", device, "up")
        except (OSError, subprocess.CalledProcessError) as error:
            cause = (getattr(error, "stderr", None) or str(error)).strip()
            warnings.warn(f"No network namespaces ({cause}): both nodes are on loopback, with no link.", stacklevel=1)
            nodes = [Node(0), Node(1)]
        yield nodes


def launchers(nodes, backend, ranks_each=1):
    """For each node, the start of its command, with a file from cluster/."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        node.command(
            *(
                Path(sys.executable).with_name("accelerate-launch"),
                "--config_file",
                ROOT / f"cluster/{backend}.yaml",
            ),
            *("--num_processes", 2 * ranks_each, "--machine_rank", node.number),
            *("--main_process_ip", nodes[0].address, "--main_process_port", port),
        )
        for node in nodes
    ]
