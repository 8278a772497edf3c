"""mpirun, srun and the Slurm script."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from launching import RESNET, ROOT, TOY, Job, checkpoints, fail, launcher, steps, succeed, summary
from shardwise import ShardwiseError
from shardwise.distributed.process_group import _agree_on_attempt
from shardwise.launch.cluster import find_cluster_launch

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs MPICH's mpirun")

STEP = {
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]-ib,big1",
    "SLURM_JOB_ID": "123456",
    "SLURM_STEP_ID": "2",
}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{key}": value
    for key, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}


def translated(environment):
    return list(find_cluster_launch(environment).environment.values())


def test_slurm_s_variables():
    assert translated(STEP) == ["9", "11", "1", "3", "gpu07-ib", "24562"]
    assert translated(STEP | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"})[-2:] == ["head", "1234"]


def test_a_batch_script_or_a_lone_task_is_one_process():
    assert find_cluster_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}) is None
    assert find_cluster_launch(STEP | {"SLURM_STEP_NUM_TASKS": "1"}) is None


def test_open_mpi_s_variables_come_before_slurm_s():
    assert translated(STEP | OPEN_MPI | {"MASTER_ADDR": "head"}) == ["3", "4", "1", "2", "head", "29500"]
    with pytest.raises(ShardwiseError, match="MASTER_ADDR"):
        find_cluster_launch(OPEN_MPI)


@needs_mpirun
def test_mpirun_gives_ddp_in_one_new_folder(tmp_path):
    output = succeed(*launcher("mpirun"), *RESNET, cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert [summary(run)[key] for key in ("backend", "processes", "communication")] == ["ddp", 2, "gloo"]
    assert output.count("test/top1") == 1


@needs_mpirun
def test_a_signal_to_mpirun_saves_the_step(tmp_path):
    job = Job(*launcher("mpirun"), *TOY, "--epochs", 500, "--output", tmp_path, STEP_SECONDS="0.02")
    job.until_step(tmp_path, 3)
    job.process.send_signal(signal.SIGTERM)
    assert job.wait() != 0
    assert summary(tmp_path)["status"] == "interrupted"
    assert checkpoints(tmp_path)[-1].startswith(f"step_{steps(tmp_path)[-1]:09d}")


@needs_mpirun
def test_an_error_under_mpirun_is_shown_once():
    assert fail(*launcher("mpirun"), *TOY, "--lr", -1).count("lr must be positive") == 1


# Stand-ins for Slurm's commands and the launcher. This one dies at once, and leaves a rank that is still saving.
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=1 "$@"',
    "scontrol": 'if [[ $1 == show ]]; then printf "gpu1\\ngpu2\\n"; else echo "$*" > requeued; fi',
    "squeue": 'echo "$JOB_STATE"',
    "accelerate": """printf '%s\\n' "$@" > arguments
        [[ $ENDS ]] && (sleep 0.2; echo "{\\"status\\": \\"$ENDS\\"}" > "${@: -1}/summary.json") &
        [[ $ENDS == finished ]]""",
}


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes run Linux")
@pytest.mark.parametrize(
    ("ends", "job_state", "requeued"),
    [
        ("interrupted", "RUNNING", True),
        ("interrupted", "COMPLETING", False),  # cancelled
        ("finished", "RUNNING", False),
        ("failed", "RUNNING", False),
        ("", "RUNNING", False),  # refused at the start, which leaves the last attempt's summary
    ],
)
def test_the_slurm_script_requeues_only_an_interrupted_run(ends, job_state, requeued, tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run/summary.json").write_text('{"status": "interrupted"}')
    slurm = {"JOB_ID": "7", "JOB_NUM_NODES": "2", "JOB_NODELIST": "gpu[1-2]", "GPUS_ON_NODE": "4", "CPUS_ON_NODE": "8"}
    job = Job(
        *("bash", ROOT / "cluster/train.sbatch", "my backend.yaml", "my recipe.py", "--output", "my run"),
        cwd=tmp_path,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        ENDS=ends,
        JOB_STATE=job_state,
        **{f"SLURM_{key}": value for key, value in slurm.items()},
    )
    assert (job.wait() == 0) == (ends == "finished"), job.output
    assert (tmp_path / "requeued").exists() == requeued
    arguments = (tmp_path / "arguments").read_text().replace("\n", "|")
    assert "--machine_rank|1|--config_file|my backend.yaml|--num_machines|2|--num_processes|8|" in arguments
    assert "--main_process_ip|gpu1|" in arguments
    assert "|my recipe.py|--output|my run|" in arguments


def test_ranks_agree_on_an_attempt_whatever_dead_ranks_left_in_the_store():
    store = dist.HashStore()
    for attempt in (1, 2):
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda rank: _agree_on_attempt(store, rank, 3), (2, 1, 0))) == [attempt] * 3
        store.add("shardwise/tickets", 1)  # a rank that died while it waited
