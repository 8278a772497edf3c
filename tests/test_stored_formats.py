"""Run folders that earlier releases wrote. Never regenerate one: add another when the format changes."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from launching import ROOT, losses, steps, succeed, summary

STORED = sorted(path for path in (Path(__file__).parent / "stored").iterdir() if path.is_dir())


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_resumes_and_ends_as_it_would_have(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    recipe = ROOT / f"recipes/{json.loads((run / 'run.json').read_text())['recipe']}.py"
    output = succeed(sys.executable, recipe, "--config", run / "config.yaml", "--stop_at_step=null", "--output", run)
    assert f"Resuming after step {summary(stored)['steps']}" in output
    unbroken = json.loads(stored.with_suffix(".json").read_text())
    assert steps(run) == list(range(1, len(unbroken["losses"]) + 1))
    assert losses(run) == pytest.approx(unbroken["losses"], rel=1e-4)
    assert summary(run)["metrics"] == pytest.approx(unbroken["metrics"], rel=1e-4)
