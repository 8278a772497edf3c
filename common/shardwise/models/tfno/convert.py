"""Conversion to and from neuraloperator's own model, which predicts the same or refuses the grid."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.kernels.fourier import kept_modes
from shardwise.models.tfno.model import TFNO, FourierLayer, SpectralConv, TuckerSpectralConv, shifts, windows
from shardwise.options.models import TFNOConfig

if TYPE_CHECKING:
    import neuralop.models


def to_neuralop(model: TFNO) -> neuralop.models.TFNO:
    """Return a stock model with a float32 copy of the weights of `model`, which must not be sharded.

    It raises an error on a grid where neuraloperator would compute another function than `model` does.
    """
    import neuralop.models

    options = dataclasses.asdict(model.config)
    frequency_shift = options.pop("frequency_shift")
    options["factorization"] = "Tucker" if model.config.factorization == "tucker" else None
    with torch.random.fork_rng(devices=[]):  # the initial weights are discarded, so leave the generator as it is
        stock = neuralop.models.TFNO(in_channels=model.in_channels, out_channels=model.out_channels, **options)
    with torch.no_grad():
        for ours, theirs in _matching_views(model, stock):
            theirs.copy_(ours)
    stock.shardwise_frequency_shift = frequency_shift  # for the way back
    if frequency_shift != "odd_grids":
        stock.fno_blocks.convs[0].register_forward_pre_hook(partial(_refuse_other_function, frequency_shift))
    return stock.to(next(model.parameters()).device).train(model.training)


def from_neuralop(stock: neuralop.models.FNO) -> TFNO:
    """Return a model with a copy of the weights of a stock FNO or TFNO."""
    _refuse_unsupported(stock)
    config = TFNOConfig(
        n_modes=list(stock.n_modes),
        hidden_channels=stock.hidden_channels,
        n_layers=stock.n_layers,
        lifting_channel_ratio=stock.lifting_channel_ratio,
        projection_channel_ratio=stock.projection_channel_ratio,
        channel_mlp_expansion=stock.fno_blocks.channel_mlp_expansion,
        channel_mlp_dropout=stock.fno_blocks.channel_mlp_dropout,
        factorization=stock.factorization,
        rank=stock.rank if _is_tucker(stock) else TFNOConfig.rank,
        domain_padding=None if stock.domain_padding is None else stock.domain_padding.domain_padding,
        frequency_shift=getattr(stock, "shardwise_frequency_shift", "odd_grids"),
    )
    with torch.random.fork_rng(devices=[]):
        model = TFNO(config, stock.in_channels, stock.out_channels)
    with torch.no_grad():
        for ours, theirs in _matching_views(model, stock):
            ours.copy_(theirs)
    return model.to(next(stock.parameters()).device).train(stock.training)


def _refuse_other_function(frequency_shift: str | None, conv: Any, inputs: tuple[Tensor, ...]) -> None:
    grid, stored = inputs[0].shape[2:], conv.n_modes
    modes = kept_modes(grid, stored)
    ours, theirs = ((shifts(rule, grid), windows(rule, stored, modes)) for rule in (frequency_shift, "odd_grids"))
    if ours != theirs:
        sides = "odd, and at least model.n_modes" if frequency_shift == "always" else "even"
        raise ShardwiseError(
            f"neuraloperator 2.0.0 would give a wrong result on this grid ({'x'.join(map(str, grid))}, as padded): "
            "it shifts frequencies along odd axes, unlike the model that these weights are from. "
            f"Use Shardwise's TFNO, or a grid whose sides before the last are {sides}."
        )


def _is_tucker(stock: neuralop.models.FNO) -> bool:
    return str(stock.factorization).lower() == "tucker"


def _refuse_unsupported(stock: neuralop.models.FNO) -> None:
    import neuralop.models
    from neuralop.layers.embeddings import GridEmbeddingND
    from neuralop.layers.spectral_convolution import SpectralConv as StockSpectralConv

    if not isinstance(stock, neuralop.models.FNO):
        raise ShardwiseError(f"Only neuraloperator's FNO and TFNO can be converted, not {type(stock).__name__}.")
    blocks, embedding = stock.fno_blocks, stock.positional_embedding
    conv = blocks.convs[0]
    is_stock_conv = type(conv) is StockSpectralConv
    supported = {
        "positional_embedding": isinstance(embedding, GridEmbeddingND)
        and all(list(bounds) == [0, 1] for bounds in embedding.grid_boundaries),
        "non_linearity": stock.non_linearity is F.gelu,
        "norm": blocks.norm is None,
        "complex_data": not stock.complex_data,
        "use_channel_mlp": blocks.use_channel_mlp,
        "channel_mlp_skip": str(blocks.channel_mlp_skip).lower() == "soft-gating",
        "fno_skip": str(blocks.fno_skip).lower() == "linear",
        "resolution_scaling_factor": stock.resolution_scaling_factor is None,
        "fno_block_precision": stock.fno_block_precision == "full",
        "stabilizer": blocks.stabilizer is None,
        "max_n_modes": not is_stock_conv or list(conv.max_n_modes) == list(conv.n_modes),
        "factorization": str(stock.factorization).lower() in ("tucker", "dense", "none"),
        "rank": not _is_tucker(stock) or isinstance(stock.rank, float),
        "fixed_rank_modes": not stock.fixed_rank_modes,
        "decomposition_kwargs": not stock.decomposition_kwargs,
        "separable": not stock.separable,
        "preactivation": not stock.preactivation,
        "conv_module": is_stock_conv,
    }
    if refused := [name for name, is_supported in supported.items() if not is_supported]:
        raise ShardwiseError(
            f"This neuraloperator model can't be converted: Shardwise does not implement its {', '.join(refused)}."
        )


def _matching_views(model: TFNO, stock: neuralop.models.FNO) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of equally shaped views that cover all parameters of both models, so copying works either way."""
    blocks = stock.fno_blocks
    yield from _mlp_views(model.lifting, stock.lifting)
    yield from _mlp_views(model.projection, stock.projection)
    for index, layer in enumerate(model.layers):
        assert isinstance(layer, FourierLayer)
        yield layer.skip_weight, blocks.fno_skips[index].conv.weight.squeeze(-1)
        yield layer.bias, blocks.convs[index].bias.view(-1)
        yield layer.gate, blocks.channel_mlp_skips[index].weight.view(-1)
        yield from _mlp_views(layer, blocks.channel_mlp[index])
        yield from _spectral_views(layer.spectral, blocks.convs[index].weight)


def _mlp_views(block: nn.Module, stock_mlp: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for name, conv in zip(("output", "hidden"), reversed(stock_mlp.fcs), strict=False):  # a linear lifting has one
        yield block.get_parameter(f"{name}_weight"), conv.weight.squeeze(-1)
        yield block.get_parameter(f"{name}_bias"), conv.bias


def _spectral_views(conv: SpectralConv, weight: Any) -> Iterator[tuple[Tensor, Tensor]]:
    axes = len(conv.stored_modes)
    modes, part = range(2, axes + 2), axes + 2  # axes of the stock (in, out, *modes, 2)
    if isinstance(conv, TuckerSpectralConv):
        core = torch.view_as_real(weight.core).permute(part, *modes, 1, 0)
        yield conv.core.view(core.shape), core
        factors = [conv.in_factor, conv.out_factor, *conv.mode_factors]
        yield from zip(factors, map(torch.view_as_real, weight.factors), strict=True)
    else:
        dense = torch.view_as_real(weight.tensor).permute(*modes, part, 1, 0)
        yield conv.get_parameter("weight").view(dense.shape), dense
