"""`shardwise tune`: the search's choices in-process, and real trials of a recipe that takes memory."""

import argparse
import shlex
from math import ceil
from pathlib import Path

import pytest
import yaml

from launching import BIN, TOY, Job
from shardwise.cli import memory_size
from shardwise.errors import ShardwiseError
from shardwise.experiments import tune as tuning
from shardwise.experiments.child import Ending
from shardwise.experiments.trials import Choice, Trial, Trials, judge
from shardwise.experiments.tune import Search, fastest, usable_backends

# A model's state on each rank, and its speed.
MODEL = {
    "single": (80, 8),
    "ddp": (90, 10),
    "zero1": (75, 7),
    "zero2": (70, 6),
    "fsdp": (50, 4),
    "zero3": (60, 3),
    "fsdp_offload": (10, 1),
    "zero3_offload": (20, 1),
}

HUNGRY = """
import sys, time
sys.path.insert(0, {folder!r})
import toy

def main(config):
    if config.micro_batch_size > 1:
        held = b"x" * 2**31
        time.sleep(60)
    toy.main(config)

toy.run_recipe(main, toy.Config)
"""


def search(budget, on_gpu=False, batchnorm=False, refused=()):
    def attempt(choice):
        state, speed = MODEL[choice.backend]
        peak, rounds = state + choice.micro_batch_size, ceil(32 / (choice.processes * choice.micro_batch_size))
        verdict = "refused" if choice.backend in refused else "fits" if peak <= budget else "too large"
        return Trial(choice, verdict, "", peak, speed - rounds / 100, rounds, batchnorm)

    trials = Search(usable_backends({}, 2, on_gpu), 2, 32, attempt).run()
    best = fastest(trials)
    return best and (best.choice.backend, best.choice.micro_batch_size), [trial.choice.backend for trial in trials]


def test_with_ample_memory_nothing_sharded_is_tried():
    assert search(1000) == (("ddp", 16), ["single", "ddp"])


@pytest.mark.parametrize(
    ("budget", "options", "best"),
    [
        (95, {}, ("ddp", 4)),
        (95, {"batchnorm": True}, ("zero1", 16)),
        (70, {}, ("fsdp", 16)),
        (78, {"refused": ["zero1", "zero2", "fsdp"]}, ("zero3", 16)),
        (55, {}, ("fsdp", 4)),
        (55, {"batchnorm": True}, ("fsdp", 4)),
        (30, {"on_gpu": True}, ("fsdp_offload", 16)),
        (30, {}, None),
    ],
)
def test_the_search_finds_the_fastest_that_fits(budget, options, best):
    found, tried = search(budget, **options)
    assert found == best
    assert len(tried) <= 12


def test_the_recipe_s_options_narrow_the_backends():
    assert usable_backends({"compression": "fp16"}, 2, False) == ["ddp"]
    assert usable_backends({"sorter": "CD-GraB"}, 2, True) == ["single", "ddp"]
    assert usable_backends({"pipeline_stages": 2}, 2, False) == ["pipeline"]
    assert "pipeline" in usable_backends({"pipeline_stages": None}, 2, False)
    assert usable_backends({}, 1, True) == ["single", "fsdp_offload", "zero3_offload"]


def test_sizes():
    assert [memory_size(text) for text in ("8GB", "8 GiB", "1.5g", "512MiB")] == [8e9, 2**33, 1.5e9, 2**29]
    for text in ("8", "0GB", "-1GB", "lots", "nanGB", ""):
        with pytest.raises(argparse.ArgumentTypeError):
            memory_size(text)


@pytest.mark.parametrize(
    ("status", "output", "verdict"),
    [
        (0, "", "too large"),
        (1, "", "too large"),
        (1, "error: Rank 0 lost contact with another rank, which has died.", "too large"),
        (1, "Traceback (most recent call last):\n  File x\ntorch.OutOfMemoryError: CUDA out of memory.", "too large"),
        (1, "error: CD-GraB needs each worker's own gradient", "refused"),
    ],
)
def test_how_a_trial_ends(status, output, verdict):
    summary = {"status": "running" if status else "stopped", "peak_memory_bytes": 11}
    summary |= {"samples_per_second": 1.0, "accumulation": 1, "batchnorm": False}
    assert judge(Choice("ddp", 2, 1), Ending(status, output), summary, budget=10).verdict == verdict


def test_the_files_stand_alone_and_overwrite_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = tuning.write_choice(Choice("zero2", 4, 3), tuning.free_output(None))
    launcher = yaml.safe_load(Path("tuned.yaml").read_text())
    assert (launcher["num_processes"], launcher["dynamo_backend"]) == (4, "no")
    assert Path(launcher["deepspeed_config"]["deepspeed_config_file"]).is_file()
    assert yaml.safe_load(layer.read_text()) == {"micro_batch_size": 3}
    assert tuning.free_output(None) == Path("tuned-2.yaml")
    Path("tuned.yaml").unlink()
    with pytest.raises(ShardwiseError, match=r"tuned\.recipe\.yaml exists"):
        tuning.free_output(Path("tuned.yaml"))


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Runs `tune` with a function in place of each launch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trials, "_ask", lambda *_: "output: null\nbatch_size: 4\ntrial_steps: null\nGPUs:\n")

    def run(launch):
        monkeypatch.setattr(Trials, "_launch", lambda self, choice, to_the_end: launch(choice, to_the_end))
        return tuning.tune(TOY[0], [], 10**9, None, 2, 3)

    return run


def test_if_nothing_fits_the_closest_is_measured(pretend):
    def launch(choice, to_the_end):
        peak = MODEL[choice.backend][0] * 10**8 if to_the_end else None
        return Trial(choice, "too large", "over the budget" if to_the_end else "passed the budget", peak)

    with pytest.raises(ShardwiseError, match=r"closest is fsdp on 2 rank\(s\) with micro-batches of 1, .* 5.00 GB"):
        pretend(launch)
    assert not list(Path().iterdir())


def test_a_recipe_s_refusal_of_its_first_trial_ends_the_search(pretend):
    with pytest.raises(ShardwiseError, match=r"^There are no data$"):
        pretend(lambda choice, _: Trial(choice, "refused", "There are no data"))


def test_accumulation_under_batchnorm_is_pointed_out(pretend, capsys):
    pretend(lambda c, _: Trial(c, "fits" if c.micro_batch_size == 1 else "too large", "", 1, 1.0, 2, True))
    assert "changes this model's result" in capsys.readouterr().out


def test_a_wrong_flag_gives_the_recipe_s_message(tmp_path):
    job = Job(BIN / "shardwise", "tune", *TOY, "--widht", 3, cwd=tmp_path)
    assert job.wait() == 1
    assert job.output.startswith("error: ")
    assert "--widht" in job.output


def test_a_real_trial_is_ended_at_the_budget_and_the_next_is_written(tmp_path):
    (tmp_path / "hungry.py").write_text(HUNGRY.format(folder=str(TOY[0].parent)))
    flags = ["--batch_size", 2, "--memory", "1.5GiB", "--num_processes", 1, "--trial_steps", 2]
    job = Job(BIN / "shardwise", "tune", "hungry.py", *flags, cwd=tmp_path, SHARDWISE_CACHE=str(tmp_path / "cache"))
    assert job.wait() == 0, job.output
    assert "passed the budget, and was ended" in job.output
    assert shlex.split(job.output.splitlines()[-1])[1:] == [
        *("launch", "--config_file", "tuned.yaml", "hungry.py", "--batch_size", "2", "--config", "tuned.recipe.yaml")
    ]
    assert yaml.safe_load((tmp_path / "tuned.recipe.yaml").read_text()) == {"micro_batch_size": 1}
    assert not list((tmp_path / "cache").glob(".tune-*"))
