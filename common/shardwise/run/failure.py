"""Shows a failure once, however many ranks meet it."""

import logging
import os
import sys
import time
from pathlib import Path

from shardwise.backends.launcher import find_launcher, local_rank, several_machines
from shardwise.errors import ShardwiseError
from shardwise.run.stopping import another_rank_ends, lost_contact

_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")
_SECONDS_FOR_RANK_0_TO_REPORT = 20  # it has most likely met the same error

logger = logging.getLogger(__name__)


def report_once(error: Exception) -> None:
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
    """Ranks that are not first linger, since their exit would make the launcher kill the one that is reporting."""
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
    """With stderr shut, since a store that has gone makes torch print a C++ stack."""
    import torch.distributed as dist

    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return dist.distributed_c10d._get_default_store().add("shardwise/failures", 1)
    finally:
        os.dup2(stderr, 2)
