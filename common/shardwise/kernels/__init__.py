"""Hand-tuned operations, each beside its plain form. Only this package chooses by device, precision or compilation."""

from shardwise.kernels.dispatch import plain_kernels

__all__ = ["plain_kernels"]
