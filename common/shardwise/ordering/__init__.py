"""Samplers that order each worker's data: D-RR at random, and CD-GraB by the gradients of the epoch before."""

from shardwise.ordering.cd_grab import CDGraB
from shardwise.ordering.drr import DRR

__all__ = ["DRR", "CDGraB"]
