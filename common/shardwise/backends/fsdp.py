"""FSDP2, wrapped per block, with or without CPU offload."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from math import ceil, prod
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise.backends.base import Backend, Shard
from shardwise.distributed import traffic
from shardwise.distributed.batching import BatchPlan
from shardwise.errors import ShardwiseError
from shardwise.launch.settings import DTYPES
from shardwise.utils.clock import PhaseClock


class FSDP(Backend):
    """Trains with FSDP2. It reduces gradients after every micro-batch, or each rank would hold them whole."""

    shards_parameters = True
    keeps_own_gradients = False
    needs_autocast = True

    def __init__(self, on_cpu: bool) -> None:
        super().__init__(on_cpu)
        if os.environ.get("FSDP_VERSION", "2") != "2":
            raise ShardwiseError("Set fsdp_version: 2. FSDP1 resumes with wrong optimizer state and is not supported.")
        self._offload = parse_flag_from_env("FSDP_OFFLOAD_PARAMS")
        self.name = "fsdp_offload" if self._offload else "fsdp"
        self.counts_bytes = on_cpu

    def start(self, precision: str) -> dict[str, Any]:
        if self.on_cpu:
            # Accelerate turns FSDP on only for what it takes to be GPU ranks, and otherwise trains unwrapped copies.
            PartialState(backend="gloo").distributed_type = DistributedType.MULTI_GPU
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",  # by class; by size it fails on tied weights and ModuleLists
            cpu_offload=CPUOffloadPolicy(pin_memory=not self.on_cpu) if self._offload else False,
            cpu_ram_efficient_loading=False,  # it unties tied weights
            activation_checkpointing=False,  # Accelerate's draws new dropout masks when it recomputes
            mixed_precision_policy=MixedPrecisionPolicy(
                param_dtype=DTYPES.get(precision), reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
        )
        return {"fsdp_plugin": plugin}

    def before_prepare(
        self, accelerator: accelerate.Accelerator, model: nn.Module, optimizer: Optimizer, plan: BatchPlan | None
    ) -> None:
        super().before_prepare(accelerator, model, optimizer, plan)
        for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
            group["fused"] = False  # DTensor has no rule for that kernel
        # Unlike DDP and ZeRO, FSDP2 keeps whatever each rank happened to initialise.
        for tensor in chain(model.parameters(), model.buffers()):
            on_device = tensor.detach().to(accelerator.device).contiguous()
            dist.broadcast(on_device, src=0)
            tensor.detach().copy_(on_device)

    def after_prepare(self, model: nn.Module, optimizer: AcceleratedOptimizer) -> None:
        super().after_prepare(model, optimizer)
        self._units: list[Any] = [module for module in self.module.modules() if isinstance(module, FSDPModule)]
        for unit in self._units if self.on_cpu and dist.get_world_size() > 1 else ():
            unit.set_custom_all_gather(_AllGather(self.accelerator.clock))
            unit.set_custom_reduce_scatter(_ReduceScatter(self.accelerator.clock))

    def _is_wrapped(self) -> bool:
        return all(isinstance(parameter, DTensor) for parameter in self.parameters.values())

    def _own_part(self, tensor: Any) -> Tensor:
        return tensor.to_local()

    def local_parameters(self) -> int:
        return sum(shard.view(shard.tensor).numel() for shard in self.shards())

    def shards(self) -> Iterator[Shard]:
        for name, parameter in self.parameters.items():
            rows, *row_shape = self.shapes[name]
            first_row = min(rows, dist.get_rank() * ceil(rows / dist.get_world_size()))
            yield Shard(name, parameter, DTensor.to_local, start=first_row * prod(row_shape))  # type: ignore[arg-type]

    def refresh_weights(self) -> None:
        # After evaluation the root module still holds the parameters that it gathered.
        for unit in self._units:
            unit.reshard()


class _Collective:
    """A base for FSDP's collectives on CPU ranks. gloo's own copy each tensor, which doubles a large one's time."""

    def __init__(self, clock: PhaseClock) -> None:
        self._clock = clock

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _exchange(self, group: Any, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Send and receive tensors, both keyed by rank within the group."""
        members = dist.get_process_group_ranks(group)
        with self._clock.during("communication"):
            traffic.exchange(*({members[peer]: part for peer, part in side.items()} for side in (outgoing, incoming)))


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()] = input_tensor
        others = _others(group)
        self._exchange(group, dict.fromkeys(others, input_tensor), {peer: parts[peer] for peer in others})


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise NotImplementedError(f"reduce-scatter by {op}")
        parts = input_tensor.view(group.size(), -1)
        others = _others(group)
        buffers = [output_tensor, *(torch.empty_like(output_tensor) for _ in others[1:])]
        self._exchange(group, {peer: parts[peer] for peer in others}, dict(zip(others, buffers, strict=True)))
        for part in (parts[group.rank()], *buffers[1:]):
            output_tensor += part
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()


def _others(group: Any) -> list[int]:
    return [peer for peer in range(group.size()) if peer != group.rank()]
