"""`make gpu-check`, rehearsed on the CPU so that no minute of a GPU goes to a typing error."""

import json
import math
import sys

import pytest

from launching import ROOT, Job, fail

CHECK = [sys.executable, ROOT / "benchmarks/gpu_check.py"]


def results(folder):
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return {(row["part"], row["case"]): row for row in rows}


def test_the_rehearsal_runs_every_part(tmp_path):
    job = Job(*CHECK, "--cpu", "--minutes", 15, "--output", tmp_path)
    assert job.wait(timeout=1000) == 0, job.output
    found = results(tmp_path)
    agreeing = [("backends", case) for case in ("single fp32", "single bf16", "fsdp fp32")]
    for case in [*agreeing, ("resume", "gpu-cpu-gpu fp32"), ("tests", "all")]:
        assert found[case]["verdict"] == "ok"
    timed = {case.split()[0]: row for (part, case), row in found.items() if part == "speed"}
    assert timed.keys() == {"tfno", "tfno_128", "lstm", "mnist", "resnet", "graphcast"}
    assert all(row[side]["samples_per_second"] > 0 for row in timed.values() for side in ("recipe", "tuned", "plain"))


def test_a_job_that_fails_fails_the_check(tmp_path):
    flags = ["--only", "speed", "--rows", "lstm", "--sides", "recipe", "--recipe_flags=--lr=-1"]
    fail(*CHECK, "--cpu", *flags, "--output", tmp_path)
    assert results(tmp_path)["speed", "lstm-recipe"]["verdict"] == "FAILED"
    assert "lr must be positive" in (tmp_path / "logs/lstm-recipe.log").read_text()


@pytest.mark.parametrize(
    ("losses", "status", "expected"),
    [([2, 1.5], "finished", 0.5), ([2], "finished", math.inf), ([2, 1], "failed", math.inf)],
)
def test_a_run_that_strays_or_ends_early_is_far_from_its_reference(losses, status, expected, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from check.agreement import distance

    for name, values, ending in (("run", losses, status), ("reference", [2, 1], "finished")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps({"loss": v}) + "\n" for v in values))
        (tmp_path / name / "summary.json").write_text(json.dumps({"status": ending}))
    assert distance(tmp_path / "run", tmp_path / "reference") == expected
