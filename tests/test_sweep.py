"""`shardwise sweep`: its file and names in-process, and one sweep through the real launchers."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launching import BIN, ROOT, TFNO, TOY, Job, losses, steps, summary
from shardwise.errors import ShardwiseError
from shardwise.experiments import sweep as sweeping
from shardwise.experiments.child import Ending
from shardwise.experiments.grid import plan_runs, run_names
from shardwise.experiments.options import as_flags


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, recipe=TFNO[0]):
        Path("sweep.yaml").write_text(f"recipe: {recipe}\n{text}\n")
        return Path("sweep.yaml")

    return write


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("tfno_backends", 8),
        ("mnist_compression", 6),
        ("lstm_sorters", 6),
        ("graphcast_stages", 4),
        ("resnet_precision", 3),
    ],
)
def test_shipped_sweeps_plan(name, count, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert sweeping.sweep(Path(f"sweeps/{name}.yaml"), Path("out"), [], dry_run=True) == 0
    assert len({line.split()[-1] for line in capsys.readouterr().out.splitlines()}) == count


def test_grid_exclude_include_and_single(write):
    runs = plan_runs(
        write(
            "grid: {seed: [0, 1], backend: [single, fsdp], processes: [2, 4]}\n"
            "exclude: [{seed: 1, backend: fsdp}]\n"
            "include: [{backend: zero3, model: {n_modes: [8, 8]}}]"
        )
    )
    assert [(run.name, run.processes) for run in runs] == [
        ("single-seed0", 1),
        ("fsdp-2ranks-seed0", 2),
        ("fsdp-4ranks-seed0", 4),
        ("single-seed1", 1),
        ("zero3-model.n_modes=8x8", None),
    ]


def test_a_file_is_read_as_meant_and_flags_beat_all_but_the_grid(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("my layer.yaml").write_text("# nothing\n")
    file = write("config: ~/my layer.yaml\nset: {epochs: 2, data: {path: ~/a b}}\ngrid: {lr: [1e-3], config: [b.yaml]}")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    (run,) = plan_runs(file, ["--epochs=1", "--shift", "-1"])
    assert as_flags(run.options) == [
        *("--config", f"{tmp_path}/my layer.yaml", "--config", "b.yaml", "--epochs", "2"),
        *("--data.path", f"{tmp_path}/a b", "--epochs", "1", "--shift=-1", "--lr", "0.001"),
    ]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("gird: {lr: [1]}", [], "gird is not a key of a sweep. Is grid meant"),
        ("grid:\n  lr: [1]\n  lr: [2]", [], "lr a second time, on line 4"),
        ("include: [{lr: 1, lr: 2}]", [], "lr a second time"),
        ("grid: {model.rank: [1], model: {rank: [2]}}", [], "model.rank a second time"),
        ("grid: {backends: [ddp]}", [], "backend must be meant"),
        ("grid: {backend: [fdsp]}", [], "no backend called fdsp"),
        ("grid: {processes: [0]}", [], "positive whole number"),
        ("grid: {lr: 1}", [], "must be a list"),
        ("grid: {output: [a]}", [], "not an option that a sweep can set"),
        ("grid: {lr: [1]}\nset: {lr: 2}", [], "both set and grid"),
        ("grid: {lr: [1]}\nexclude: [{lr: 2}]", [], "not in the grid"),
        ("grid: {lr: [1]}\nexclude: [{lrr: 1}]", [], "Is lr meant"),
        ("grid: {lr: [1]}\nexclude: [{lr: 1}]", [], "no runs"),
        ("grid: {lr: [1", [], "sweep.yaml"),
        ("grid:" + "".join(f"\n  k{k}: {list(range(10))}" for k in range(12)), [], "1,000,000,000,000 combinations"),
        ("grid: {lr: [1]}", ["--lr", "2"], "varies lr"),
        ("grid: {lr: [1]}", ["--dryrun"], "needs a value"),
        ("grid: {lr: [1]}", ["stray"], "neither a flag"),
    ],
)
def test_mistakes_are_named(write, text, flags, message):
    with pytest.raises(ShardwiseError, match=message):
        plan_runs(write(text), flags)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("set: {epocs: 2}\ngrid: {seed: [0, 1]}", [], "--epocs is not an option of this recipe. Is --epochs meant"),
        ("grid: {seed: [0, 1]}", ["--model.hiden_channels", "3"], "Is --model.hidden_channels meant"),
        ("grid: {lr: [0.1, -1]}", [], "sweep.yaml: run lr=-1: lr must be positive"),
    ],
)
def test_an_option_that_the_recipe_refuses_stops_the_sweep_before_it_starts(write, text, flags, message):
    with pytest.raises(ShardwiseError, match=message):
        sweeping.sweep(write(text), Path("out"), flags)
    assert not Path("out").exists()


def test_names_are_safe_and_distinct():
    values = ["../../x", "a/b", "a_b", "A_b", "<b>=1+1", "é\n", "x" * 500, "x" * 501, None, "null", {"a": 1}]
    names = run_names([{"k": value, "seed": 0} for value in values] + [{"backend": "..", "seed": 0}], "toy")
    assert len({name.lower() for name in names}) == len(names)
    assert all(shlex.quote(name) == name == Path(name).name and name[0] not in ".-" for name in names)
    assert all(len(name) < 200 and name.endswith("-seed0") for name in names)
    assert run_names([{"seed": 3}], "toy") == ["toy-seed3"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ('step 1\nerror: Parser key "lr":\n  Expected a float\nmore', 'Parser key "lr": Expected a float'),
        ("error: Rank 1 failed.\nTraceback (most recent call last):\n  File x\nKeyError: 'a'\n", "KeyError: 'a'"),
        ("step 1\n", None),
    ],
)
def test_a_failure_s_cause_is_one_line(output, cause):
    assert Ending(1, output).cause == cause


def test_a_finished_run_with_other_settings_is_not_taken_as_done(write, monkeypatch, capsys):
    launches = []

    def finish(command, *_):
        launches.append(command)
        Path(command[-1], "summary.json").write_text(json.dumps({"status": "finished"}))
        return Ending(0, "")

    monkeypatch.setattr(sweeping, "run_child", finish)
    monkeypatch.setattr(sweeping, "compare_runs", lambda runs, report: "")
    file, layer = write("config: layer.yaml\ngrid: {seed: [0]}"), Path("layer.yaml")
    layer.write_text("compression: fp16")
    assert sweeping.sweep(file, Path("out"), []) == 0
    layer.write_text("compression: fp16  # halves the bytes")
    assert (sweeping.sweep(file, Path("out"), ["--time_limit", "9"]), len(launches)) == (0, 1)
    assert (sweeping.sweep(file, Path("out"), ["--epochs", "9"]), len(launches)) == (0, 2)
    layer.write_text("compression: bf16")
    assert (sweeping.sweep(file, Path("out"), ["--epochs", "9", "--backend", "ddp"]), len(launches)) == (1, 2)
    refusal = capsys.readouterr().err
    assert "compression was fp16 and is now bf16" in refusal
    assert "launcher.distributed_type was NO and is now MULTI_GPU" in refusal


def test_a_dry_run_only_prints_and_needs_no_torch(write):
    file = write("grid: {backend: [zero3]}")
    program = "import sys, shardwise.cli, shardwise.experiments.tune\ntry: shardwise.cli.main()\n"
    program += "finally: assert 'torch' not in sys.modules"
    flag = ["--data.path", "it's; $x"]
    command = [sys.executable, "-c", program, "sweep", file, "--output", "my runs", "--dry_run", *flag]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shlex.split(printed)[-4:] == [*flag, "--output", "my runs/zero3"]
    assert not Path("my runs").exists()


def test_a_real_sweep_is_interrupted_resumed_and_compared(write, tmp_path):
    out, runs = tmp_path / "my runs", "{backend: zero1}, {backend: single}, {lr: 0.03, backend: single}"
    file = write(f"set: {{processes: 2}}\ninclude: [{runs}, {{backend: single, compression: fp16}}]", *TOY)
    command = [BIN / "shardwise", "sweep", file, "--output", out, "--epochs", 2]

    job = Job(*command, cwd=tmp_path, STEP_SECONDS="0.5")
    job.until_step(out / "zero1", 1)
    (rank := job.rank(0)).suspend()  # or the run could finish while the second sweep checks its options
    with pytest.raises(ShardwiseError, match="Another sweep"):
        sweeping.sweep(file, out, [])
    rank.resume()
    job.process.terminate()
    job.until(lambda: job.process.poll() is not None)
    assert (job.process.returncode, job.processes()) == (128 + signal.SIGTERM, [])
    assert summary(out / "zero1")["status"] == "interrupted"
    assert not (out / "single").exists()

    job = Job(*command, cwd=tmp_path)
    assert job.wait() == 1, job.output
    assert "failed: --compression fp16 needs DDP" in job.output
    assert "not started" in job.output
    assert "Resuming after step" in (out / "zero1/output.log").read_text()
    assert steps(out / "zero1") == list(range(1, 13))
    assert [path.name for path in out.glob("[!.]*") if path.is_file()] == ["report.html"]

    write(f"set: {{processes: 2}}\ninclude: [{runs}]", *TOY)
    job = Job(*command, cwd=tmp_path)
    assert job.wait() == 0, job.output
    assert job.output.count("already finished") == 3

    check = [BIN / "shardwise", "compare", "--check", out / "single"]
    assert Job(*check, out / "zero1").wait() == 0
    job = Job(*check, out / "lr=0.03-single")
    pairs = zip(losses(out / "single"), losses(out / "lr=0.03-single"), strict=True)
    step = next(step for step, (a, b) in enumerate(pairs, start=1) if abs(a - b) > 1e-4 * max(a, b))
    assert job.wait() == 1
    assert f"step {step}" in job.output.split("check failed")[1]
