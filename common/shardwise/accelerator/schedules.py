"""Learning-rate schedules, counted in optimizer steps."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warmup_cosine(optimizer: Optimizer, total_steps: int, warmup_steps: int = 0) -> LambdaLR:
    """Rise linearly from the first step, then follow a cosine that reaches zero as the run ends."""

    def factor(steps_done: int) -> float:
        if steps_done < warmup_steps:
            return (steps_done + 1) / warmup_steps
        progress = (steps_done - warmup_steps) / max(1, total_steps - warmup_steps)
        return (1 + math.cos(math.pi * min(1.0, progress))) / 2

    return LambdaLR(optimizer, factor)


def step_decay(optimizer: Optimizer, every_steps: int, factor: float) -> LambdaLR:
    """Multiply the learning rate by `factor` after every `every_steps` steps."""
    return LambdaLR(optimizer, lambda steps_done: factor ** (steps_done // every_steps))


def one_cycle(optimizer: Optimizer, total_steps: int, rising_share: float) -> LambdaLR:
    """Rise linearly from the first step, then fall linearly to reach zero as the run ends."""
    peak = max(1, round(rising_share * total_steps))
    return LambdaLR(
        optimizer, lambda done: min((done + 1) / peak, max(0, total_steps - done) / (total_steps - peak + 1))
    )
