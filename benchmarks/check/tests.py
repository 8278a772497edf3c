"""Runs the tests that are marked `gpu`, each file in a process of its own."""

import sys

from check.jobs import ROOT, Check


def check_tests(check: Check, spare_seconds: float) -> None:
    """Report each file's outcome. Without a GPU all would skip, so one process goes through them."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    jobs = {}
    for name, paths in ({"all": files} if check.on_cpu else {path.stem: [path] for path in files}).items():
        flags = [
            "-m",
            "gpu",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            f"--basetemp={check.folder / 'logs' / name}",
        ]
        jobs[name] = check.start(name, [sys.executable, "-m", "pytest", *flags, *paths], spare_seconds)
    for name, job in jobs.items():
        fault, lines = job.wait(), job.log.read_text().splitlines()
        check.report("tests", name, "FAILED" if fault else "ok", "; ".join(filter(None, [*lines[-1:], fault])))
