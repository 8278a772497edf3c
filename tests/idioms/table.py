"""Launches idioms and compares them. `python -m idioms.table BACKEND,... [IDIOM ...]` prints those that differ."""

import json
import math
import sys
import tempfile
from pathlib import Path

import idioms
from launching import Job, launcher

RANKS = {"single": 1, "ddp": 3, "fsdp": 2, "zero2": 2, "zero3": 2}


def launch(backend, folder, names=()):
    start = launcher(backend, RANKS[backend]) if RANKS.get(backend, 1) > 1 else launcher("python")
    library = "stock" if backend == "stock" else "ours"
    runner = Path(__file__).with_name("runner.py")
    return Job(*start, runner, folder / backend, library, *names, HF_HUB_OFFLINE="1", HF_HOME=str(folder / "hub"))


def results(folder, backend, name):
    paths = (folder / backend / name / f"{rank}.json" for rank in range(RANKS.get(backend, 1)))
    return [json.loads(path.read_text()) if path.exists() else {} for path in paths]


def difference(value, expected, tolerance, place="result"):
    """Describe the first place where two results differ, or return None."""
    if isinstance(expected, dict) and isinstance(value, dict) and value.keys() == expected.keys():
        pairs = [(key, value[key], expected[key]) for key in expected]
    elif isinstance(expected, list) and isinstance(value, list) and len(value) == len(expected):
        pairs = list(zip(range(len(value)), value, expected, strict=True))
    elif isinstance(expected, float) and isinstance(value, int | float):
        is_close = math.isclose(value, expected, rel_tol=tolerance, abs_tol=tolerance / 10)
        return None if is_close else f"{place} is {value}, not {expected}"
    else:
        return None if value == expected else f"{place} is {value!s:.200}, not {expected!s:.200}"
    return next(filter(None, (difference(*pair, tolerance, f"{place}[{key!r}]") for key, *pair in pairs)), None)


def outcome(folder, backend, name):
    """Return "same", "refused" or "wrong", and the details."""
    function, ranks = idioms.IDIOMS[name], results(folder, backend, name)
    (reference,) = results(folder, function.reference, name)
    if errors := [result for result in ranks if "error" in result]:
        first = min(errors, key=lambda result: result["time"])  # the others may only have lost their peer
        return "refused" if first["error"] == "ShardwiseError" else "wrong", f"{first['error']}: {first['text']}"
    if "value" not in reference:
        return "wrong", f"the reference failed: {reference}"
    for rank, result in enumerate(ranks):
        if "value" not in result:
            return "wrong", f"rank {rank} hung or aborted"
        if found := difference(result["value"], reference["value"], function.tolerance):
            return "wrong", f"on rank {rank}, {found}"
    return "same", ""


def main(backends, *names):
    folder, names = Path(tempfile.mkdtemp(prefix="idioms")), names or list(idioms.load())
    references = {idioms.load()[name].reference for name in names}
    for job in [launch(backend, folder, names) for backend in references | {*backends.split(",")}]:
        assert job.wait(1200) == 0, job.output
    for name in names:
        for backend in backends.split(","):
            kind, details = outcome(folder, backend, name)
            if kind != "same":
                print(f"{name} on {backend}: {kind}: {details}")
    print(f"The logs are in {folder}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
