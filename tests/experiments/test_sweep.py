"""`shardwise sweep`: its file and names in-process, and one sweep through the real launchers."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launching import BIN, LSTM, ROOT, TFNO, TOY, Job, losses, run_here, steps, summary
from shardwise.compare import compare_runs
from shardwise.errors import ShardwiseError
from shardwise.experiments import sweep as sweeping
from shardwise.experiments.child import Ending
from shardwise.experiments.grid import plan_runs, run_names
from shardwise.experiments.launcher import as_flags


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


@pytest.fixture
def again(monkeypatch):
    """Sweeps with the recipe run in this process, and returns the exit status and the runs that were launched."""
    launched = []

    def launch(command, *_):
        launched.append(Path(command[-1]).name)
        try:
            run_here(command[next(index for index, word in enumerate(command) if word.endswith(".py")) :])
        except ShardwiseError as error:
            return Ending(1, f"error: {error}")
        return Ending(0, "")

    def again(*flags):
        launched.clear()
        return sweeping.sweep(Path("sweep.yaml"), Path("out"), flags), launched

    monkeypatch.setattr(sweeping, "run_child", launch)
    monkeypatch.setattr(sweeping, "compare_runs", lambda runs, report: compare_runs(runs))
    monkeypatch.setattr(sweeping, "_check_options", lambda *_: None)
    return again


def test_a_finished_run_with_other_settings_is_not_taken_as_done(write, again, capsys):
    write("config: layer.yaml\ngrid: {seed: [0, 1]}", *TOY)
    layer = Path("layer.yaml")
    layer.write_text("mixed_precision: bf16")
    assert again() == (0, ["toy-seed0", "toy-seed1"])
    layer.write_text("mixed_precision: bf16  # halves the bytes")
    assert again("--time_limit", "900") == (0, ["toy-seed0"])
    assert again("--epochs", "4") == (0, ["toy-seed0", "toy-seed1"])
    layer.write_text("mixed_precision: fp16")
    Path("out/toy-seed1/summary.json").write_text("")
    assert again("--epochs", "4", "--backend", "ddp") == (1, [])
    refusal = capsys.readouterr().err
    assert refusal.count("mixed_precision was bf16 and is now fp16") == 2
    assert "launcher.distributed_type was NO and is now MULTI_GPU" in refusal


def test_runs_on_data_that_have_changed_are_refused_with_one_launch_for_each_path(write, again, capsys):
    def text(name, words):
        Path(name).mkdir(exist_ok=True)
        for split in ("train", "valid", "test"):
            Path(name, f"{split}.txt").write_text("".join(f"{words[n * n % 5]} {words[n % 5]}\n" for n in range(200)))

    def grid(rates):
        write(f"config: {LSTM[2]}\nset: {{epochs: 1}}\ngrid: {{data.path: [a, b], lr: {rates}}}", LSTM[0])

    text("a", "abcde")
    text("b", "abcde")
    grid([1, 2])
    assert again()[0] == 0
    text("a", "abcde")
    assert again() == (0, ["data.path=a-lr=1", "data.path=b-lr=1"])
    assert capsys.readouterr().out.count("  already finished") == 4

    text("b", "abcdd")
    grid([1, 2, 3])
    assert again() == (1, [f"data.path={name}-lr={lr}" for name in "ab" for lr in (1, 3)])
    out, err = capsys.readouterr()
    assert re.findall(r"error: (\S+): It finished with other data", err) == [f"data.path=b-lr={n}" for n in (1, 2)]
    assert "the data differ" in " ".join(out.split())


def test_runs_from_weights_that_have_changed_are_refused(write, again, capsys):
    run_here([*TOY, "--output", "first"], [*TOY, "--seed", 5, "--output", "second"])
    shutil.copy("first/model.safetensors", "start.safetensors")
    write("set: {init_from: start.safetensors}\ngrid: {seed: [0, 1]}", *TOY)
    assert again()[0] == 0
    shutil.copy("second/model.safetensors", "start.safetensors")
    assert again() == (1, ["toy-seed0"])
    assert capsys.readouterr().err.count("other data or weights: init_from") == 2


def test_a_finished_run_that_lost_a_file_is_rebuilt(write, again, capsys):
    write("grid: {seed: [0, 1, 2, 3, 4, 5]}", *TOY)
    assert again()[0] == 0
    runs = sorted(Path("out").glob("toy-*"))
    before = [(summary(run)["metrics"], (run / "model.safetensors").read_bytes()) for run in runs]
    (runs[1] / "model.safetensors").unlink()
    (runs[2] / "summary.json").write_text("")
    (runs[3] / "summary.json").write_text('{"status": "finis')
    (runs[4] / "model.safetensors").write_bytes(before[4][1][:-1] + bytes([before[4][1][-1] ^ 1]))
    capsys.readouterr()
    assert again() == (0, [run.name for run in runs[:5]])
    assert capsys.readouterr().out.count("  already finished") == 2
    assert [(summary(run)["metrics"], (run / "model.safetensors").read_bytes()) for run in runs] == before
    assert again() == (0, [runs[0].name])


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
    assert job.output.count("  already finished") == 3

    check = [BIN / "shardwise", "compare", "--check", out / "single"]
    assert Job(*check, out / "zero1").wait() == 0
    job = Job(*check, out / "lr=0.03-single")
    pairs = zip(losses(out / "single"), losses(out / "lr=0.03-single"), strict=True)
    step = next(step for step, (a, b) in enumerate(pairs, start=1) if abs(a - b) > 1e-4 * max(a, b))
    assert job.wait() == 1
    assert f"step {step}" in job.output.split("check failed")[1]
