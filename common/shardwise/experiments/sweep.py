"""`shardwise sweep`: launch each run of a grid that is not done yet, and compare them."""

import ast
import fcntl
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from shardwise.compare import compare_runs
from shardwise.config import CHECK_FLAG
from shardwise.errors import ShardwiseError
from shardwise.experiments.child import Ending, run_child, say
from shardwise.experiments.grid import PlannedRun, plan_runs
from shardwise.experiments.launcher import (
    as_flags,
    as_text,
    deepspeed_file,
    dotted,
    launch_command,
    pasteable,
    read_backend,
    read_mapping,
)
from shardwise.run.folder import RunFolder
from shardwise.run.stopping import SignalWatch
from shardwise.utils.documents import parse_json
from shardwise.utils.files import expand_home, write_json

_LOG, _SETTINGS = "output.log", ".sweep.json"
_LENGTH = {"epochs", "max_steps"}
_MOOT_ONCE_FINISHED = {"stop_at_step", "time_limit", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"}
_STALE = "holds another experiment: "
_GIVEN_JSON = "the contents of deepspeed_config"


def sweep(file: Path, output: Path, flags: Sequence[str], dry_run: bool = False) -> int:
    """Run a sweep file into the folder `output`, and return the exit status."""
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
    """Have the recipe check every run's options in one process: a launch for each would take seconds to refuse."""
    recipe, flags = runs[0].recipe, {f"run {run.name}": as_flags(run.options) for run in runs}
    check = subprocess.run([sys.executable, recipe, CHECK_FLAG], input=json.dumps(flags).encode(), capture_output=True)
    if check.returncode:
        cause = Ending(check.returncode, check.stderr.decode(errors="replace")).cause
        raise ShardwiseError(f"{file}: {cause or f'{recipe} is not a recipe: it must call shardwise.run_recipe.'}")


def _run_all(runs: list[PlannedRun], output: Path) -> int:
    failures = {}
    judged: dict[str, str | None] = {}
    with SignalWatch(interrupts=False) as signals:
        for number, run in enumerate(runs, start=1):
            say(f"[{number}/{len(runs)}] {run.name}")
            try:
                say(f"  {_advance(run, output / run.name, signals, judged)}")
            except (ShardwiseError, OSError) as error:
                failures[run.name] = str(error)
                say(f"  failed: {error}")
            if signals.received:
                say("The sweep is interrupted. The same command carries on.")
                return 128 + signals.first
    try:
        say("\n" + compare_runs([output / run.name for run in runs], report=output / "report.html"))
        say(f"\nThe page is in {output / 'report.html'}.")
    finally:
        for name, cause in failures.items():
            print(f"error: {name}: {cause}", file=sys.stderr)
    return 1 if failures else 0


def _advance(run: PlannedRun, path: Path, signals: SignalWatch, judged: dict[str, str | None]) -> str:
    """Start, resume or skip a run, and say how that ended.

    Only the recipe knows whether a finished run's data are still the same, so one such run is launched for all that
    share its inputs. `judged` keeps what the recipe found to have changed in each set of inputs.
    """
    folder, settings = RunFolder(path), _settings(run)
    path.mkdir(exist_ok=True)
    if not folder.has_records():
        write_json(path / _SETTINGS, settings)
    changes, before, inputs = _changes(path, settings), _summary(folder), None
    is_lost = folder.has_records() and not before  # so it may have finished
    is_done = before.get("status") == "finished" and not _LENGTH & changes.keys()
    # The recipe would call it finished under another backend, precision or compression too.
    stale = [change for key, change in changes.items() if key not in {*_MOOT_ONCE_FINISHED, *_LENGTH}]
    if stale and (is_lost or before.get("status") == "finished"):
        raise _stale(path, f"{'ran' if is_lost else 'finished'} with other settings: {'; '.join(stale)}")
    if is_whole := is_done and folder.model.is_file():
        inputs, exported_at = _inputs(run, folder), folder.model.stat().st_mtime_ns
        if change := judged.get(inputs):
            raise _stale(path, f"finished with other data or weights: {change}")
        # A model that was written to since the last launch gets its own, in which the recipe checks it.
        if inputs in judged and exported_at <= (path / _SETTINGS).stat().st_mtime_ns:
            return "already finished"
        say("  checking that its data and weights are unchanged")
    elif changes:
        say(f"  since its last launch, {'; '.join(changes.values())}")

    command, started, launched_before = _command(run, path), time.monotonic(), _launched_at(path)
    say(f"  {pasteable(command)}")
    ending = run_child(command, path / _LOG, signals)
    launched = _launched_at(path) != launched_before
    if launched or not ending.status:  # a run that refused the new settings keeps its old ones
        write_json(path / _SETTINGS, settings)
    summary = _summary(folder)
    status = summary.get("status")
    if inputs and (change := (ending.cause or "").partition(_STALE)[2].partition(". Use the same")[0]):
        judged[inputs] = change
        raise _stale(path, f"finished with other data or weights: {change}")
    if inputs and not ending.status:
        judged[inputs] = None
    if not ending.status and is_whole and not launched and folder.model.stat().st_mtime_ns == exported_at:
        return "already finished"
    if not ending.status and status in ("finished", "stopped"):
        return f"{status} in {time.monotonic() - started:.0f} s"
    saved = launched and status == "interrupted" and f"interrupted, with step {summary['steps']} saved"
    if signals.received:
        return saved or "interrupted"
    cause = ending.cause or saved or f"It ended with status {ending.status} and no message, as when a rank is killed."
    raise ShardwiseError(f"{cause} (see {path / _LOG})")


def _stale(path: Path, how: str) -> ShardwiseError:
    return ShardwiseError(f"It {how}. Delete {path}, or give another --output.")


def _summary(folder: RunFolder) -> dict[str, Any]:
    """Read a run's summary; nothing if it is damaged, since the recipe then writes it anew."""
    try:
        summary = folder.read_summary()
    except ShardwiseError:
        return {}
    needed = {"status", "epochs", "metrics"} if summary.get("status") == "finished" else {"status"}
    return summary if needed <= summary.keys() else {}


def _inputs(run: PlannedRun, folder: RunFolder) -> str:
    """Return a key shared by runs with the same identity, read from the same places. Any text may name a place."""
    about = folder.read_about()
    stored = [about.get(key) for key in ("format", "identity", "initial_weights")]
    options = [
        (key, value)
        for key, value in dotted(about.get("config") or {}).items()
        if key.startswith("data") or '"' in json.dumps(value)
    ]
    files = [(key, text) for key, value in run.options if os.path.exists(text := as_text(value))]  # noqa: PTH110
    return sha256(json.dumps([stored, options, files]).encode()).hexdigest()


def _command(run: PlannedRun, path: Path) -> list[str]:
    return launch_command(run.backend, run.processes, run.recipe, as_flags([*run.options, ("output", str(path))]))


def _settings(run: PlannedRun) -> dict[str, str]:
    """Return all that the sweep gives a run. Files count by their contents, without comments."""
    values = {"the recipe's code": _code_digest(run.recipe), "processes": run.processes}
    values |= {f"launcher.{key}": value for key, value in dotted(read_backend(run.backend)).items()}
    if file := deepspeed_file(run.backend):
        values["the DeepSpeed config"] = _json_digest(file)
    for key, value in run.options:
        values |= dotted(read_mapping(value, "config")) if key == "config" else {key: value}
    if (given := values.get("deepspeed_config")) and (path := expand_home(given, "deepspeed_config")).is_file():
        values[_GIVEN_JSON] = _json_digest(path)
    return {key: as_text(value) for key, value in values.items()}


def _changes(path: Path, now: dict[str, str]) -> dict[str, str]:
    try:
        before = dict(parse_json((path / _SETTINGS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise ShardwiseError(f"{path} holds a run that no sweep started. Move it, or give another --output.") from None
    return {
        key: f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in before | now
        if before.get(key) != now.get(key) and (key != _GIVEN_JSON or key in before)  # older sweeps lack it
    }


def _launched_at(path: Path) -> int | None:
    """Return when run.json was written, which a recipe does anew once it has accepted a launch."""
    record = path / "run.json"
    return record.stat().st_mtime_ns if record.exists() else None


def _code_digest(recipe: Path) -> str:
    source = recipe.read_bytes()
    with suppress(SyntaxError, ValueError):  # its launch will show that
        source = ast.unparse(ast.parse(source)).encode()
    return _digest(source)


def _json_digest(file: Path) -> str:
    return _digest(b"".join(file.read_bytes().split()))


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:8]
