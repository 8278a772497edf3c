"""mpirun and srun."""

import shutil
import signal

import pytest

from launching import RESNET, TOY, Job, checkpoints, fail, launcher, steps, succeed, summary
from shardwise import ShardwiseError
from shardwise.backends.cluster import find_cluster_launch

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
