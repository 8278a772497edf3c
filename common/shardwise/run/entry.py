"""Runs a recipe's `main`: parses its flags, reports a failure once for all ranks, and exits."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import NoReturn

from shardwise.config import RunConfig, parse_config
from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import find_launcher, local_rank, several_machines
from shardwise.run.console import start_logging
from shardwise.run.stopping import Stop, another_rank_ends, follow_launcher, follow_other_ranks, lost_contact
from shardwise.utils.host import before_heavy_imports

_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")
_SECONDS_FOR_RANK_0_TO_REPORT = 20  # it has most likely met the same error

logger = logging.getLogger(__name__)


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

        from shardwise.distributed.collectives import barrier

        follow_other_ranks(find_launcher(), done)  # by now, the launcher has started them all
        try:
            main(config)
        except Stop as stop:
            status = int(stop.code or 0)
        if dist.is_initialized():
            barrier()  # launchers kill the other ranks as soon as one exits non-zero
            done.set()
            leave_process_group(status)
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        report_once(error)
        _exit(1)
    sys.exit(status)


def leave_process_group(status: int) -> NoReturn:
    """Destroy the process group and exit at once: gloo's threads can outlive it, and abort Python's shutdown."""
    import torch.distributed as dist

    dist.destroy_process_group()
    atexit._run_exitfuncs()
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Exit without Python's clean-up, which can wait for ever on a collective that another rank will not join."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def report_once(error: Exception) -> None:
    """Log an error, unless another rank has failed first."""
    if not _is_first_to_fail():
        return
    rank = os.environ.get("RANK", "0")
    if isinstance(error, ShardwiseError | OSError):
        logger.error("%s", error)
    elif isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER):
        logger.error(lost_contact())
    else:
        logger.error("Rank %s failed.", rank, exc_info=error)
    if several_machines():
        time.sleep(1)  # the store may go with this rank, and the others have yet to learn that the cause was shown


def _is_first_to_fail() -> bool:
    """Return whether to report. Later ranks linger, or their exit would make the launcher kill the reporting one."""
    dist = sys.modules.get("torch.distributed")  # an error in the options comes before torch is imported
    if not dist or not dist.is_initialized():
        return not local_rank() or not another_rank_ends(find_launcher(), _SECONDS_FOR_RANK_0_TO_REPORT)
    if several_machines() and dist.get_rank():
        time.sleep(0.3)  # an error that all ranks meet belongs in the first machine's output
    try:
        if _count_failure() == 1:
            return True
    except dist.DistError:  # the store has gone with the rank or the machine that kept it
        if several_machines() and not local_rank():
            return True
    time.sleep(1)
    return False


def _count_failure() -> int:
    """Count this failure in the store, with stderr shut: a store that has gone makes torch print a C++ stack."""
    import torch.distributed as dist

    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return dist.distributed_c10d._get_default_store().add("shardwise/failures", 1)
    finally:
        os.dup2(stderr, 2)
