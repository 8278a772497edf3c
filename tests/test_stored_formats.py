"""Run folders that earlier releases wrote. Never regenerate one: add another when the format changes."""

import json
import shutil
from pathlib import Path

import pytest

from launching import ROOT, SEVERAL, as_json, launcher, losses, steps, succeed, summary

STORED = sorted(path for path in (ROOT / "tests/stored").glob("format*") if path.is_dir())
DATA = ROOT / "tests/stored/data"  # generated noise


def resume(run, *flags):
    about = json.loads((run / "run.json").read_text())
    moved = ["--data.path", DATA / Path(path).name] if (path := about["config"]["data"]["path"]) else []
    recipe = ROOT / f"recipes/{about['recipe']}.py"
    return [recipe, "--config", run / "config.yaml", "--stop_at_step=null", *moved, *flags, "--output", run]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    commands = [resume(shutil.copytree(stored, folder / stored.name)) for stored in STORED]
    before_sorters = shutil.copytree(Path(__file__).parent / "stored/format1-tfno", folder / "refused")
    commands.append(resume(before_sorters, "--sorter", "D-RR"))
    return folder, succeed(*launcher("torchrun"), SEVERAL, as_json(commands))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_resumes_and_ends_as_it_would_have(stored, resumed):
    run, output = resumed[0] / stored.name, resumed[1]
    assert f"Resuming after step {summary(stored)['steps']}, from {run}" in output
    unbroken = json.loads(stored.with_suffix(".json").read_text())
    assert steps(run) == list(range(1, len(unbroken["losses"]) + 1))
    assert losses(run) == pytest.approx(unbroken["losses"], rel=1e-4)
    assert summary(run)["metrics"] == pytest.approx(unbroken["metrics"], rel=1e-4)


def test_an_option_that_a_stored_run_predates_counts_as_its_default(resumed):
    assert "sorter was None and is now D-RR" in (resumed[0] / "refused.txt").read_text()
