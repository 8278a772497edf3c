"""Runs idioms on one rank of a launch: `runner.py FOLDER stock|ours [IDIOM ...]`.

Imports are most of a launch, so each idiom gets a fork of this process, with a rendezvous of its own.
"""

import atexit
import faulthandler
import gc
import json
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import accelerate
import numpy as np
import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SECONDS = int(os.environ.get("IDIOM_SECONDS", 120))


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"An idiom returned a {type(value).__name__}.")


def run(function, library, folder):
    """Be one rank of an idiom's script, and write what became of it."""
    imported = len(sys.modules)
    log = os.open(folder / f"{RANK}.log", os.O_WRONLY | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.chdir(folder / "work")
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(SECONDS)
    atexit._clear()
    try:
        if RANKS > 1:
            dist.init_process_group("gloo", (folder / "store").as_uri(), rank=RANK, world_size=RANKS)
        torch.manual_seed(0)
        result = json.dumps({"value": function(library.Accelerator)}, default=plain)
        atexit._run_exitfuncs()
    except Exception as error:
        traceback.print_exc()
        result = json.dumps({"error": type(error).__name__, "text": str(error), "time": time.time()})
    (folder / f"{RANK}.part").write_text(result)  # a rank may be ended at any time
    (folder / f"{RANK}.part").rename(folder / f"{RANK}.json")
    (folder / f"{RANK}.imports").write_text(" ".join(list(sys.modules)[imported:]))
    sys.stdout.flush()
    os._exit("value" not in json.loads(result))


def supervise(child, folder):
    """Wait for a fork. End it when another rank has failed, as a launcher would."""
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (folder / "failed").exists():
            os.kill(child, signal.SIGKILL)
        time.sleep(0.01)
    if ended[1]:
        (folder / "failed").touch()


def main(folder, kind, *names):
    sys.path[0] = str(Path(__file__).parent.parent)
    idioms, library = import_module("idioms").load(), accelerate
    if kind == "ours":
        library = import_module("shardwise")
        import_module("shardwise.launch.launcher").find_launcher()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        import_module("shardwise.backends.zero").import_deepspeed(True)
    for name in names or idioms:
        own = Path(folder, name)
        (own / "work").mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # the launcher's file names it by a relative path
            (own / "work/ds_configs").symlink_to(Path("ds_configs").resolve())
        gc.freeze()
        if not (child := os.fork()):
            run(idioms[name], library, own)
        supervise(child, own)
        with suppress(FileNotFoundError):
            for module in (own / f"{RANK}.imports").read_text().split():  # so that the next fork need not
                with suppress(ImportError):
                    import_module(module)


if __name__ == "__main__":
    main(*sys.argv[1:])
