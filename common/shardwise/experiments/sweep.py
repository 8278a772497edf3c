"""`shardwise sweep`: launch each run of a grid that is not done yet, and compare them."""

import ast
import fcntl
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from shardwise.compare import compare_runs
from shardwise.config import CHECK_FLAG
from shardwise.errors import ShardwiseError
from shardwise.experiments.child import Ending, Signals, run_child, say
from shardwise.experiments.grid import PlannedRun, plan_runs
from shardwise.experiments.launcher import deepspeed_file, launch_command, pasteable, read_backend
from shardwise.experiments.options import as_flags, as_text, dotted, read_mapping, user_path
from shardwise.files import write_json
from shardwise.run.folder import RunFolder

_LOG, _SETTINGS = "output.log", ".sweep.json"
_MOOT_ONCE_FINISHED = {"stop_at_step", "time_limit", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"}


def sweep(file: Path, output: Path, flags: Sequence[str], dry_run: bool = False) -> int:
    """Returns the exit status."""
    runs = plan_runs(file, flags)
    for run in runs:
        _settings(run)  # a file that cannot be read is named before anything starts
    _check_options(file, runs)
    if dry_run:
        for run in runs:
            say(pasteable(_command(run, output / run.name)))
        return 0
    if output.is_file() or RunFolder(output).has_records():
        raise ShardwiseError(f"--output {output} is a {'file' if output.is_file() else 'run'}, not a folder of runs.")
    output.mkdir(parents=True, exist_ok=True)
    with (output / ".sweep.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShardwiseError(f"Another sweep is using {output}. Wait for it, or give another --output.") from None
        return _run_all(runs, output)


def _check_options(file: Path, runs: list[PlannedRun]) -> None:
    """The recipe judges every run's options in one process, since a launch apiece would take seconds to refuse."""
    recipe, flags = runs[0].recipe, {f"run {run.name}": as_flags(run.options) for run in runs}
    check = subprocess.run([sys.executable, recipe, CHECK_FLAG], input=json.dumps(flags).encode(), capture_output=True)
    if check.returncode:
        cause = Ending(check.returncode, check.stderr.decode(errors="replace")).cause
        raise ShardwiseError(f"{file}: {cause or f'{recipe} is not a recipe: it must call shardwise.run_recipe.'}")


def _run_all(runs: list[PlannedRun], output: Path) -> int:
    failures = {}
    with Signals() as signals:
        for number, run in enumerate(runs, start=1):
            say(f"[{number}/{len(runs)}] {run.name}")
            try:
                say(f"  {_advance(run, output / run.name, signals)}")
            except (ShardwiseError, OSError) as error:
                failures[run.name] = str(error)
                say(f"  failed: {error}")
            if signals.received:
                say("The sweep is interrupted. The same command carries on.")
                return 128 + signals.received
    try:
        say("\n" + compare_runs([output / run.name for run in runs], report=output / "report.html"))
        say(f"\nThe page is in {output / 'report.html'}.")
    finally:
        for name, cause in failures.items():
            print(f"error: {name}: {cause}", file=sys.stderr)
    return 1 if failures else 0


def _advance(run: PlannedRun, path: Path, signals: Signals) -> str:
    """Start, resume or skip a run, and say how that ended."""
    folder, settings = RunFolder(path), _settings(run)
    path.mkdir(exist_ok=True)
    if not folder.has_records():
        write_json(path / _SETTINGS, settings)
    changes = _changes(path, settings)
    if folder.read_summary().get("status") == "finished":
        # The recipe would call it finished under another backend, precision or compression too.
        if stale := [change for key, change in changes.items() if key not in {*_MOOT_ONCE_FINISHED, "epochs"}]:
            raise ShardwiseError(
                f"It finished with other settings: {'; '.join(stale)}. Delete {path}, or give another --output."
            )
        if "epochs" not in changes:
            return "already finished"
    if changes:
        say(f"  since its last launch, {'; '.join(changes.values())}")

    command, started, launched_before = _command(run, path), time.monotonic(), _launched_at(path)
    say(f"  {pasteable(command)}")
    ending = run_child(command, path / _LOG, signals)
    launched = _launched_at(path) != launched_before
    if launched or not ending.status:  # a run that refused the new settings keeps its old ones
        write_json(path / _SETTINGS, settings)
    summary = folder.read_summary()
    status = summary.get("status")
    if not ending.status and status in ("finished", "stopped"):
        return f"{status} in {time.monotonic() - started:.0f} s"
    saved = launched and status == "interrupted" and f"interrupted, with step {summary['steps']} saved"
    if signals.received:
        return saved or "interrupted"
    cause = ending.cause or saved or f"It ended with status {ending.status} and no message, as when a rank is killed."
    raise ShardwiseError(f"{cause} (see {path / _LOG})")


def _command(run: PlannedRun, path: Path) -> list[str]:
    return launch_command(run.backend, run.processes, run.recipe, as_flags([*run.options, ("output", str(path))]))


def _settings(run: PlannedRun) -> dict[str, str]:
    """All that the sweep gives a run. Files count by their contents, without comments."""
    values = {"the recipe's code": _code_digest(run.recipe), "processes": run.processes}
    values |= {f"launcher.{key}": value for key, value in dotted(read_backend(run.backend)).items()}
    if file := deepspeed_file(run.backend):
        values["the DeepSpeed config"] = _digest(b"".join(file.read_bytes().split()))
    for key, value in run.options:
        values |= dotted(read_mapping(user_path(value), "config")) if key == "config" else {key: value}
    return {key: as_text(value) for key, value in values.items()}


def _changes(path: Path, now: dict[str, str]) -> dict[str, str]:
    try:
        before = dict(json.loads((path / _SETTINGS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise ShardwiseError(f"{path} holds a run that no sweep started. Move it, or give another --output.") from None
    return {
        key: f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in before | now
        if before.get(key) != now.get(key)
    }


def _launched_at(path: Path) -> int | None:
    """A recipe writes run.json anew once it has accepted a launch."""
    record = path / "run.json"
    return record.stat().st_mtime_ns if record.exists() else None


def _code_digest(recipe: Path) -> str:
    source = recipe.read_bytes()
    with suppress(SyntaxError, ValueError):  # its launch will show that
        source = ast.unparse(ast.parse(source)).encode()
    return _digest(source)


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:8]
