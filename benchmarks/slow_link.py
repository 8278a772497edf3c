"""MNIST's step time on two nodes over a slowed link, by --compression. Needs root, for `ip netns` and `tc`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ROOT, print_header, print_row

sys.path.append(str(ROOT / "tests"))
from namespaces import DEVICE, Node, launchers, two_nodes

RATES = {"100 Mbit/s": "100mbit", "1 Gbit/s": "1gbit", "not slowed": None}
COMPRESSIONS = ("none", "fp16", "powersgd")
STEPS, BATCH = 30, 64


def slow_down(nodes: list[Node], rate: str | None) -> None:
    """A small burst, since that much passes at full speed, which would flatter the small messages."""
    shaper = ["tbf", "rate", rate, "burst", "8kb", "latency", "500ms"] if rate else ["pfifo"]
    for node in nodes:
        node.run("tc", "qdisc", "replace", "dev", DEVICE, "root", *shaper)


def transmitted(node: Node) -> int:
    return int(node.run("cat", f"/sys/class/net/{DEVICE}/statistics/tx_bytes"))


def measure(nodes: list[Node], compression: str) -> tuple[dict, int]:
    """The run's summary, and the bytes that node 1 put on the link. Node 0 also sends the initial weights."""
    before = transmitted(nodes[1])
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "data.generated_train_samples": 2 * STEPS * BATCH,
            "batch_size": BATCH,
            "trial_steps": STEPS,
            "compression": compression,
            "powersgd_start_step": 1,
            "output": folder,
        }
        recipe = ["recipes/mnist.py", *(f"--{key}={value}" for key, value in flags.items())]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        jobs = [
            subprocess.Popen([*launcher, *recipe], cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)
            for launcher in launchers(nodes, "ddp")
        ]
        if [job.wait() for job in jobs] != [0, 0]:
            sys.exit(f"The run with --compression {compression} failed.")
        return json.loads(Path(folder, "summary.json").read_text()), transmitted(nodes[1]) - before


def main() -> None:
    with two_nodes() as nodes:
        if not nodes[0].namespace:
            sys.exit("This needs network namespaces: install iproute2, and run it as root.")
        print_header("link", "compression", "ms a step", "`bytes_sent_per_step`", "the interface's bytes a step")
        for link, rate in RATES.items():
            slow_down(nodes, rate)
            for compression in COMPRESSIONS:
                summary, sent = measure(nodes, compression)
                milliseconds = f"{1000 * BATCH / summary['samples_per_second']:.1f}"
                print_row(link, compression, milliseconds, f"{summary['bytes_sent_per_step']:,}", f"{sent // STEPS:,}")


if __name__ == "__main__":
    main()
