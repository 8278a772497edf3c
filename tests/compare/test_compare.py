import csv
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from shardwise import cli
from shardwise.compare import compare_runs

STORED = Path(__file__).parents[1] / "stored" / "format1-tfno"
LOSSES = [1 / step for step in range(1, 13)]


@pytest.fixture
def make_run(tmp_path):
    def make(name, losses=LOSSES, status="finished", backend="ddp", launch=None, metrics=None, times=False, **config):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        config = {"output": None, "seed": 0, "lr": 0.1, "log_every": 1, "model": {"width": 8}} | config
        rows = [{"step": step, "epoch": 1, "loss": loss, "lr": 0.1} for step, loss in enumerate(losses, 1)]
        rows = [row for row in rows if row["step"] % config["log_every"] == 0]
        rows.append({"step": len(losses), "epoch": 1, "val/l2": 0.5, "val/samples": 4})
        summary = {
            "status": status,
            "backend": backend,
            "processes": 2,
            "steps": 0 if status == "running" else len(losses),
            "samples_per_second": 100.0,
            "seconds": {"data": 0.25, "forward_backward": 2.0},
            "peak_memory_bytes": 2**30,
            "bytes_sent_per_step": 4096 if backend == "ddp" else None,
            "ranks": [{"peak_memory_bytes": 2**30}, {"peak_memory_bytes": 2**29}],
            "metrics": metrics or {"test/l2": 0.25},
        }
        launch = {"launcher": "accelerate", "versions": {"torch": "2.11"}, "git_commit": "a" * 40} | (launch or {})
        (folder / "run.json").write_text(json.dumps({"format": 1, "recipe": "tfno", "config": config}))
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "launch.yaml").write_text(yaml.safe_dump(launch))
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if times:
            (folder / "times.jsonl").write_text(json.dumps({"step": len(losses), "seconds": 600.0}) + "\n")
        return folder

    return make


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwise", "compare", *map(str, arguments)])
        status = 0
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def document(command):
    return lambda *runs: json.loads(command(*runs, "--json")[1], parse_constant=pytest.fail)


def deepspeed(**zero):
    return {"deepspeed_config": {"zero_optimization": zero}}


def test_two_backends_agree_and_show_their_costs(make_run, command):
    close = [loss * (1 + 1e-6) for loss in LOSSES]
    status, out, _ = command(make_run("a"), make_run("b", close, backend="zero3"), "--check")
    assert status == 0
    for expected in ("zero3", "1.00 / 0.50", "4,096", "not counted", "test/l2", "agrees with a within 1.0e-06"):
        assert expected in out
    assert "model.width" not in out


def test_a_parting_is_named_by_its_step_and_fails_only_the_check(make_run, command):
    runs = make_run("a"), make_run("b", LOSSES[:4] + [loss * 1.01 for loss in LOSSES[4:]], lr=0.2)
    status, _, err = command(*runs, "--check")
    assert (status, err) == (1, "check failed: The loss curves part at step 5: b from a.\n")
    assert command(*runs)[0] == command(*runs, "--check", "--tolerance", "0.02")[0] == 0


def test_other_lengths_and_intervals_are_compared_on_shared_steps(make_run, command):
    status, out, _ = command(make_run("a"), make_run("b", LOSSES[:9], "stopped", log_every=3), "--check")
    assert status == 0
    assert "3 steps that they share" in out
    assert "b was stopped early" in " ".join(out.split())


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"log_every": 5}, {"log_every": 7}, "shares no logged step"),
        ({"losses": [1, math.nan]}, {"losses": [1, math.nan]}, "step 2"),
        ({"losses": [1, math.inf]}, {"losses": [1, math.inf]}, "step 2"),
        ({}, {"losses": [*LOSSES, math.nan]}, "not finite at step 13"),
        ({}, {"status": "failed"}, "failed"),
        ({"status": "interrupted"}, {}, "interrupted"),
        ({}, {"status": "running"}, "killed, at step 12"),
        ({}, {"log_every": 100}, "no other loss curve"),
    ],
)
def test_what_cannot_be_confirmed_fails_the_check(make_run, command, document, first, second, reason):
    runs = make_run("a", **first), make_run("b", **second)
    status, _, err = command(*runs, "--check")
    assert status == 1
    assert reason in err
    assert document(*runs)["agree"] is False


def test_settings_leave_out_noise_but_not_an_offload(make_run, document):
    ddp = make_run("ddp", launch={"launcher_flags": {"main_process_port": 1}})
    other = make_run("other", launch={"launcher_flags": {"main_process_port": 2}, "versions": {"torch": "2.12"}})
    zero3 = make_run("zero3", backend="zero3", launch=deepspeed(stage=3, bucket=5))
    offload = make_run("off", backend="zero3_offload", launch=deepspeed(stage=3, bucket=5, offload={"device": "cpu"}))

    def differing(*runs):
        return {key for run in document(*runs)["runs"] for key in run["settings"]}

    assert differing(ddp, other) == {"versions.torch"}
    assert differing(ddp, zero3) == {"backend"}
    assert differing(zero3, offload) == {"backend", "deepspeed.zero_optimization.offload.device"}
    assert differing(ddp, make_run("newer", compression="none", new_option=1)) == set()
    assert differing(ddp, make_run("compressed", compression="fp16")) == {"compression"}
    assert differing(*(make_run(f"w{n}", model={"weights": dict.fromkeys("ab"[:n], 1)}) for n in (1, 2))) == {
        "model.weights"
    }


def test_seeds_are_grouped_and_checked_seed_against_seed(make_run, command, document, tmp_path):
    for backend in ("ddp", "fsdp"):
        for seed in (0, 1):
            losses = [loss + seed for loss in LOSSES]
            make_run(f"{backend}-seed{seed}", losses, backend=backend, seed=seed, metrics={"test/l2": 1.0 + 2 * seed})
    status, out, _ = command(tmp_path, "--check")
    assert status == 0
    assert re.search(r"fsdp \(2 seeds\) +2 finished .* 2 ± 1\.4\n", out)
    assert command(tmp_path / "ddp-seed0", tmp_path / "ddp-seed1", "--check")[0] == 1

    make_run("ddp-seed2", [9.0], "failed", seed=2, metrics={"test/l2": 100.0})
    spread = document(tmp_path)["groups"][0]["metrics"]["test/l2"]
    assert spread == {"mean": 2.0, "std": pytest.approx(2**0.5), "n": 2}


def test_a_folder_of_runs_shows_every_kind_of_ending(make_run, document, tmp_path):
    with (make_run("run-2", status="running") / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "epoch": 1, "lo')
    (make_run("run-10") / "summary.json").write_text("[")
    (tmp_path / "run-11").mkdir()
    (tmp_path / "run-12").mkdir()
    (tmp_path / "run-12" / "train.log").write_text("refused")
    make_run("x/same")
    make_run("y/same")
    before = sorted(tmp_path.rglob("*"))
    assert [(run["name"], run["status"], run["steps"]) for run in document(tmp_path)["runs"]] == [
        ("run-2", "killed", 12),
        ("run-10", "damaged", 12),
        ("run-11", "not started", None),
        ("run-12", "not started", None),
        ("x/same", "finished", 12),
        ("y/same", "finished", 12),
    ]
    assert sorted(tmp_path.rglob("*")) == before
    assert "not started" in compare_runs([tmp_path / "run-11", tmp_path / "run-12"])


def test_a_live_run_is_told_by_its_lock(make_run, document):
    run = make_run("live", status="running")
    script = (
        "import sys, pathlib; from shardwise.run.folder import RunFolder;"
        "folder = RunFolder(pathlib.Path(sys.argv[1])); folder.acquire(folder.read_about(), {});"
        "print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, run], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        status = document(run)["runs"][0]["status"]
        job.communicate(b"\n")
    assert (status, document(run)["runs"][0]["status"]) == ("running", "killed")


def test_bad_input_is_one_message(make_run, command, tmp_path):
    run = make_run("a")
    (tmp_path / "empty").mkdir()
    (make_run("newer") / "run.json").write_text('{"format": 99}')
    for *arguments, message in [
        (tmp_path / "nowhere", "does not exist"),
        (run / "config.yaml", "is a file"),
        (tmp_path / "empty", "is empty"),
        (tmp_path / "newer", "newer Shardwise"),
        (run, "--output", run / "summary.json", "ends in .html"),
    ]:
        status, out, err = command(*arguments)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert message in err
    assert command(run, "--tolerance", "nan")[0] == 2


@pytest.mark.parametrize(("runs", "width", "name"), [(2, 80, "r"), (10, 80, "r"), (10, 120, "r"), (10, 80, "x" * 90)])
def test_text_fits_the_terminal(make_run, command, monkeypatch, tmp_path, runs, width, name):
    monkeypatch.setenv("COLUMNS", str(width))
    for index in range(runs):
        metrics = {f"test/rmse/u_component_of_wind_{level}": level + index for level in range(40)} | {"test/loss": 1}
        make_run(f"{name}{index}", lr=index, metrics=metrics, data={"path": f"/long{'/folder' * 20}/{index}/file"})
    out = command(tmp_path)[1]
    assert max(map(len, out.splitlines())) <= width
    for expected in ("33 more metrics", "test/loss", "/1/file"):
        assert expected in out
    assert command(tmp_path, "--all")[1].count("test/rmse/") >= 40


def test_names_stay_text(make_run, command, document, tmp_path):
    names = ["<b>=1+1", "=1+1", "a|b\x1b[2J\n", os.fsdecode(b"caf\xe9")]
    runs = [make_run(name, note=name.encode(errors="replace").decode(), **{"<i>": name[:1]}) for name in names]
    for form in ([], ["--markdown"], ["--csv"], ["--json"]):
        assert "\x1b" not in command(*runs, *form)[1]
    rows = list(csv.DictReader(io.StringIO(command(*runs, "--csv")[1])))
    assert [row["name"] for row in rows] == ["<b>=1+1", "'=1+1", r"a|b\x1b[2J\n", r"caf\udce9"]
    assert rows[0]["metrics.test/l2"] == "0.25"
    assert [run["name"] for run in document(*runs)["runs"]] == names
    assert r"| \<b\>=1+1 |" in command(*runs, "--markdown")[1]

    compare_runs(runs, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;=1+1" in page
    assert "<b>" not in page
    assert "<i>" not in page


def test_the_page_is_whole_and_small(make_run, command, tmp_path):
    long = make_run("long", [1 + math.sin(step) / 2 for step in range(30_000)], times=True)
    Image.new("RGB", (8, 8)).save(long / "prediction.png")
    (long / "torn.png").write_bytes(b"\x89PNG")
    report = tmp_path / "new" / "report.html"
    assert command(long, make_run("untimed"), STORED, "--output", report)[0] == 0
    page = report.read_text()
    for expected in ("Training loss by wall-clock time", "val/l2 by step", "data:image/png", "cannot be read"):
        assert expected in page
    assert "times.jsonl: untimed, format1-tfno" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert len(page) < 200_000


def test_the_text_form_imports_nothing_heavy(make_run):
    script = (
        "import sys; from shardwise.cli import main; main();"
        "assert not {'torch', 'matplotlib', 'pandas'} & sys.modules.keys()"
    )
    arguments = [sys.executable, "-c", script, "compare", STORED, make_run("a")]
    assert "format1-tfno" in subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def with_inputs(run, data, format=2, log=None, **about):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format": format, "identity": {"data": data}} | about))
    if log:
        (run / "train.log").write_text(log)
    return run


def test_other_data_show_in_every_form_and_are_no_seeds(make_run, command, document, tmp_path):
    a = with_inputs(make_run("a"), "xxh3-one", format=1)
    b = with_inputs(make_run("b", [2 * loss for loss in LOSSES], seed=1), "xxh3-two")
    for form in ([], ["--markdown"], ["--json"], ["--csv"]):
        out = command(a, b, *form, "--output", tmp_path / "page.html")[1]
        for text in (" ".join(out.split()), (tmp_path / "page.html").read_text().replace("<wbr>", "")):
            assert all(words in text for words in ("data.fingerprint", "xxh3-one", "xxh3-two", "the data differ"))
    assert document(a, b)["groups"] == []
    assert document(a, b)["conclusion"] == "The loss curves part at step 1: b from a; the data differ."
    assert document(a, with_inputs(make_run("c"), "xxh3-two"))["conclusion"].endswith("0.0001; the data differ.")


def test_the_same_data_and_weights_under_other_paths_are_seeds_of_one_group(make_run, document):
    def run(seed, weights):
        folder = make_run(f"s{seed}", seed=seed, data={"path": f"/copy{seed}"}, init_from=f"/start{seed}")
        return with_inputs(folder, "xxh3-one", initial_weights={"init_from": {"contents": weights}})

    found = document(run(0, "xxh3-w"), run(1, "xxh3-w"), run(2, "xxh3-other"))
    assert [group["runs"] for group in found["groups"]] == [["s0", "s1"]]
    assert "data.fingerprint" not in found["runs"][0]["settings"]
    assert found["runs"][2]["settings"]["init_from.fingerprint"] == "xxh3-other"
    assert [run["curve"]["description"].count("differ") for run in found["runs"]] == [0, 0, 1]
    assert found["runs"][2]["curve"]["description"].endswith("the initial weights differ")


@pytest.mark.parametrize(
    ("log", "format", "words"),
    [
        ("28x28, streamed (workers: 0)", 2, "the data cannot be compared"),
        ("28x28, streamed (workers: 0)", 1, "the data differ"),
        ("28x28, in memory", 2, "the data differ"),
    ],
)
def test_fingerprints_by_two_methods_show_no_difference(make_run, document, log, format, words):
    a, b = (make_run(name, data={"path": "/images"}) for name in "ab")
    found = document(
        with_inputs(a, "one", 1, log, image_format={}), with_inputs(b, "two", format, log, image_format={})
    )
    assert found["conclusion"].endswith(f"; {words}.")
    assert ("data.fingerprint" in found["runs"][0]["settings"]) == (words == "the data differ")


def test_a_weather_file_s_older_fingerprint_shows_no_difference(document, tmp_path):
    stored = STORED.with_name("format1-graphcast-files")
    later = with_inputs(shutil.copytree(stored, tmp_path / "later"), "xxh3-new")
    assert document(stored, later)["conclusion"].endswith("; the data cannot be compared.")
