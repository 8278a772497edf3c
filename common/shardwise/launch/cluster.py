"""Finds a launch by mpirun or srun, and translates its variables into those that torchrun would have set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from shardwise.errors import ShardwiseError

# Rank, ranks, local rank and local ranks. MPI comes first, since inside a Slurm job mpirun goes through srun.
# A batch script has SLURM_PROCID too, but only srun's tasks have the variables of a step.
_VARIABLES = (
    (
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections


@dataclass(frozen=True)
class ClusterLaunch:
    """A launch by mpirun or srun."""

    name: str
    rank_variable: str
    daemon: psutil.Process
    """What started this machine's ranks."""
    environment: dict[str, str]


def find_cluster_launch(environment: Mapping[str, str] = os.environ) -> ClusterLaunch | None:
    """Return the launch if this is one of several ranks of mpirun or srun, else None."""
    found = next((row for row in _VARIABLES if all(key in environment for key in row[1:])), None)
    if found is None or environment[found[2]] == "1":
        return None
    name, daemon = found[0], _daemon(found[1])
    rank, ranks, local_rank, local_ranks = (environment[key] for key in found[1:])
    if name == "srun":
        local_ranks = _tasks_by_node(local_ranks)[int(environment["SLURM_NODEID"])]
        address = _first_host(environment["SLURM_STEP_NODELIST"])
        job = 10 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    else:
        address, job = environment.get("MASTER_ADDR", ""), 9_500
    if local_ranks == ranks:
        address, job = "127.0.0.1", job if name == "srun" else daemon.pid
    if not address:
        raise ShardwiseError(
            "mpirun started ranks on several machines, and they need the first one's name: "
            "mpirun ... env MASTER_ADDR=HOST python RECIPE."
        )
    translated = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_ranks,
        "MASTER_ADDR": environment.get("MASTER_ADDR", address),
        "MASTER_PORT": environment.get("MASTER_PORT", str(_PORTS[job % len(_PORTS)])),
    }
    return ClusterLaunch(name, found[1], daemon, translated)


def has_variable(process: psutil.Process, name: str) -> bool:
    """Return whether a process started with this environment variable; False if it has ended or is another user's."""
    try:
        return name in process.environ()
    except psutil.Error:
        return False


def _daemon(rank_variable: str) -> psutil.Process:
    """Return the nearest ancestor process that is not a rank's own wrapper script."""
    own = psutil.Process()
    return next((process for process in own.parents() if not has_variable(process, rank_variable)), own)


def _tasks_by_node(counts: str) -> list[str]:
    """Expand Slurm's "4(x2),3" into each node's number of tasks."""
    return [tasks for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(nodes: str) -> str:
    """Return the first host of a Slurm list such as "gpu[07-09,12],big1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
