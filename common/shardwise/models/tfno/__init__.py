"""The Tucker-factorised Fourier neural operator: neuraloperator's function, faster, with parameters that shard."""

from shardwise.models.tfno.convert import from_neuralop, to_neuralop
from shardwise.models.tfno.losses import relative_h1, relative_l2
from shardwise.models.tfno.model import TFNO
from shardwise.options.models import TFNOConfig

__all__ = ["TFNO", "TFNOConfig", "from_neuralop", "relative_h1", "relative_l2", "to_neuralop"]
