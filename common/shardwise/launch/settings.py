"""Settings that a flag, the launcher's YAML and DeepSpeed's JSON can each state."""

from collections import defaultdict
from typing import Any

import torch

from shardwise.errors import ShardwiseError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# The names of the settings, as error messages show them.
BATCH = "the batch size"
MICRO_BATCH = "the micro-batch size"
ACCUMULATION = "accumulation"
CLIPPING = "clipping (0 is off)"
PRECISION = "precision"
STAGES = "the number of pipeline stages"

MICRO_BATCH_FLAG = "--micro_batch_size"


class AgreedSettings:
    """Collects what each source says of a setting. No source overrules another: they agree, or the run is refused."""

    def __init__(self) -> None:
        self._settings: dict[str, list[tuple[Any, str]]] = defaultdict(list)

    def add(self, setting: str, value: Any, source: str) -> None:
        """Record a source's value, and refuse it if an earlier one differs. None and "auto" state nothing."""
        if value is None or value == "auto":
            return
        for earlier, earlier_source in self._settings[setting]:
            if earlier != value:
                raise contradiction(setting, f"{earlier_source} gives {earlier}", f"{source} gives {value}")
        self._settings[setting].append((value, source))

    def value(self, setting: str) -> Any:
        return self._settings[setting][0][0] if self._settings[setting] else None

    def source(self, setting: str) -> str:
        return self._settings[setting][0][1]


def contradiction(setting: str, first: str, second: str) -> ShardwiseError:
    """Return the error for two sources that disagree on a setting."""
    return ShardwiseError(
        f"Two sources disagree on {setting}: {first}, but {second}. "
        "State it in one place, and leave it out of the other."
    )
