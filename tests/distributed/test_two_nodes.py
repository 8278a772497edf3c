"""Two launchers, each with its own network, working folder and cache."""

import pytest

from launching import (
    GRAPHCAST,
    LSTM,
    MNIST,
    ROOT,
    SEVERAL,
    TOY,
    Job,
    as_json,
    checkpoints,
    losses,
    run_here,
    steps,
    summary,
)
from namespaces import launchers, two_nodes

LONG_TOY = [*TOY, "--epochs", 8]
RECIPES = {"mnist": MNIST, "toy": LONG_TOY, "graphcast": GRAPHCAST}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run_here(*([*words, "--output", folder / name] for name, words in RECIPES.items()))
    return {name: pytest.approx(losses(folder / name), rel=1e-4) for name in RECIPES}


@pytest.fixture
def launch(tmp_path):
    """Starts a command on both nodes, or a command on each."""
    jobs = []

    def start(backend, *commands, **environment):
        for number, launcher in enumerate(launchers(nodes, backend)):
            home = tmp_path / f"node{number}"
            home.mkdir(exist_ok=True)
            if backend == "pipeline":
                (home / "ds_configs").symlink_to(ROOT / "ds_configs")
            own = {"SHARDWISE_CACHE": str(home / "cache"), "SHARDWISE_FOLDER_TIMEOUT": "1", "GLOO_SOCKET_IFNAME": None}
            jobs.append(Job(*launcher, *commands[number % len(commands)], cwd=home, **own | environment))
        return jobs[-2:]

    with two_nodes() as nodes:
        yield start
        for job in jobs:
            job.kill()


def finish(jobs):
    assert [job.wait() for job in jobs] == [0, 0], [job.output for job in jobs]


def test_ddp_gives_one_process_s_losses_and_differences_between_nodes_are_named(launch, alone, tmp_path):
    def commands(lr, words):
        text = tmp_path / words
        text.mkdir()
        for split in ("train", "valid", "test"):
            (text / f"{split}.txt").write_text(f"{words}\n" * 500)
        refused = [
            [*TOY, "--lr", lr, "--output", tmp_path / "refused_options"],
            [*LSTM, "--data.path", text, "--output", tmp_path / "refused_data"],
        ]
        return [SEVERAL, as_json([*refused, [*MNIST, "--output", tmp_path / "run"]])]

    finish(launch("ddp", commands(1, "a b c"), commands(2, "a b d")))
    assert "lr is 1.0 on rank 0 and 2.0 on rank 1" in (tmp_path / "refused_options.txt").read_text()
    assert "different data" in (tmp_path / "refused_data.txt").read_text()
    assert losses(tmp_path / "run") == alone["mnist"]
    assert [summary(tmp_path / "run")[key] for key in ("backend", "processes")] == ["ddp", 2]
    assert not list((tmp_path / "run").glob(".shared*"))


def test_a_pipeline_across_the_link_gives_one_process_s_losses(launch, alone, tmp_path):
    finish(launch("pipeline", [*GRAPHCAST, "--output", tmp_path / "run"]))
    assert losses(tmp_path / "run") == alone["graphcast"]
    assert summary(tmp_path / "run")["pipeline_stages"] == 2


def test_a_lost_node_ends_the_other_and_fsdp_resumes_the_job(launch, alone, tmp_path):
    run = tmp_path / "run"
    lost, left = launch("ddp", [*LONG_TOY, "--output", run], STEP_SECONDS="0.1")
    lost.until_step(run, 8)
    lost.kill()  # the harder one to lose: it keeps the store, and speaks for all
    assert left.wait(timeout=60) != 0
    assert left.output.count("lost contact") == 1, left.output
    assert "most recent call" not in left.output
    assert checkpoints(run)

    finish(launch("fsdp", [*LONG_TOY, "--output", run]))
    assert "Resuming after step" in (run / "train.log").read_text()
    assert (summary(run)["backend"], steps(run)) == ("fsdp", list(range(1, 49)))
    assert losses(run) == alone["toy"]


def test_a_run_folder_that_is_not_shared_is_refused_at_the_start(launch, tmp_path):
    jobs = launch("ddp", [*TOY, "--output", "runs/a"])
    assert all(job.wait(timeout=120) for job in jobs)
    output = "".join(job.output for job in jobs)
    assert output.count("error: ") == 1, output
    assert f"does not see rank 0's files in {tmp_path / 'node1/runs/a'}" in output
    assert not any(tmp_path.glob("node?/runs"))
