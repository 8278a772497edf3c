"""A recipe's process, from its flags to its exit status."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from io import StringIO
from typing import NoReturn

from shardwise.backends.launcher import find_launcher, local_rank
from shardwise.config import RunConfig, parse_config
from shardwise.run.console import start_logging
from shardwise.run.failure import report_once
from shardwise.run.stopping import Stop, follow_launcher, follow_other_ranks
from shardwise.startup import before_heavy_imports


def run_recipe[Config: RunConfig](main: Callable[[Config], None], config_type: type[Config]) -> NoReturn:
    """Parse the command line, call `main`, and show any failure once, however many ranks meet it."""
    before_heavy_imports()
    start_logging(is_main=lambda: os.environ.get("RANK", "0") == "0")
    status, done = 0, threading.Event()
    try:
        follow_launcher(find_launcher())
        with redirect_stdout(StringIO() if local_rank() else sys.stdout):
            config = parse_config(config_type, sys.argv[1:], sys.modules[main.__module__].__doc__)
        import torch.distributed as dist

        follow_other_ranks(find_launcher(), done)  # by now, the launcher has started them all
        try:
            main(config)
        except Stop as stop:
            status = int(stop.code or 0)
        if dist.is_initialized():
            dist.barrier()  # launchers kill the other ranks as soon as one exits non-zero
            done.set()
            leave_process_group(status)
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        report_once(error)
        _exit(1)
    sys.exit(status)


def leave_process_group(status: int) -> NoReturn:
    """gloo's threads outlive a group that FSDP or DeepSpeed still holds, and can abort Python as it shuts down."""
    import torch.distributed as dist

    dist.destroy_process_group()
    atexit._run_exitfuncs()
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Skip Python's clean-up, which can wait for ever on a collective that another rank will not join."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
