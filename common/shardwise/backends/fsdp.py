"""FSDP2, sharded per block, with or without CPU offload."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from math import ceil, prod
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import parse_flag_from_env
from accelerate.utils.fsdp_utils import get_parameters_from_modules
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from shardwise.backends.base import Shard, parameters_of
from shardwise.backends.sharded import Sharded, is_elementwise, part_of
from shardwise.distributed import rendezvous, traffic
from shardwise.errors import ShardwiseError
from shardwise.launch.settings import DTYPES
from shardwise.utils.autograd import leaves_of
from shardwise.utils.clock import PhaseClock


class FSDP(Sharded):
    """Trains with FSDP2. Gradients are reduced after every micro-batch, or they would stay whole on each rank.

    An optimizer that needs whole matrices steps on the proxies, and so keeps its whole state on every rank.
    """

    shards_parameters = can_be_compiled = True

    def __init__(self, on_cpu: bool) -> None:
        super().__init__(on_cpu)
        if os.environ.get("FSDP_VERSION", "2") != "2":
            raise ShardwiseError("Set fsdp_version: 2. FSDP1 resumes with wrong optimizer state and is not supported.")
        self._offload = parse_flag_from_env("FSDP_OFFLOAD_PARAMS")
        self.name = "fsdp_offload" if self._offload else "fsdp"
        self.counts_bytes = on_cpu

    def forget(self) -> None:
        super().forget()
        self._units: list[Any] = []
        self._places_in: dict[nn.Module, list[tuple[nn.Module, str, str]]] = {}
        self._unsharded: dict[str, Tensor] = {}  # what a forward pass computes with
        self._on_shards: dict[Optimizer, bool] = {}

    def start(self, precision: str) -> dict[str, Any]:
        if self.on_cpu:
            # Accelerate turns FSDP on only for what it takes to be GPU ranks.
            PartialState(backend="gloo").distributed_type = DistributedType.MULTI_GPU
        self._plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_offload=CPUOffloadPolicy(pin_memory=not self.on_cpu) if self._offload else False,
            cpu_ram_efficient_loading=False,  # Transformers would load no weights on the other ranks
            activation_checkpointing=False,
            mixed_precision_policy=MixedPrecisionPolicy(
                param_dtype=DTYPES.get(precision), reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
        )
        return {"fsdp_plugin": self._plugin}

    # Preparing

    def _place(self, module: nn.Module, blocks: list[nn.Module], to_device: bool) -> None:
        self._check_shardable(module)
        self._copy_from_rank_0(chain(module.parameters(), module.buffers()))
        for parameter in module.parameters():
            parameter.data = parameter.data.contiguous()
        if classes := self._plugin.transformer_cls_names_to_wrap:
            blocks = [layer for layer in module.modules() if type(layer).__name__ in classes]
        places, first = self._find_places(module), len(self._units)
        self._shard(module, blocks)
        self._make_proxies(places)
        kept = [parameter for parameter in module.parameters() if self.names[parameter] not in self.trained]
        for parameter in kept:
            parameter.data = parameter.data.to(self.accelerator.device)
        self._replicate(kept)
        for unit in self._units[first:]:
            inside = set(unit.modules())
            self._places_in[unit] = [place for place in places if place[0] in inside and place[2] in self.trained]

    def _shard(self, module: nn.Module, blocks: list[nn.Module]) -> None:
        uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
        # FSDP shards no scalars. A parameter that is tied to one outside its block has to be gathered for both.
        ignored = {parameter for parameter in uses if not parameter.ndim}
        ignored |= get_parameters_from_modules(self._plugin.ignored_modules, module, self.accelerator.device)
        roots = [root for root in _callable_parts(module) if _holds_all_uses(root, uses)]
        units = [block for block in reversed(blocks) if block not in roots and _holds_all_uses(block, uses)]
        mesh = init_device_mesh(self.accelerator.device.type, (self.placement.ranks,))
        for unit in (*units, *roots):
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=None if unit in roots else self._plugin.reshard_after_forward,
                mp_policy=self._plugin.mixed_precision_policy,
                offload_policy=self._plugin.cpu_offload or OffloadPolicy(),
                ignored_params=ignored,
            )
            self._adapt(unit)
        for root in roots:
            root.register_forward_hook(self._watch_outputs)
            root._get_fsdp_state()._lazy_init()  # type: ignore[operator]  # while the modules hold FSDP's tensors
        for layer in module.modules():
            # These would take a proxy for a new shard, and so would FSDP's `_apply`.
            for hooks in (
                layer._load_state_dict_post_hooks,
                layer._load_state_dict_pre_hooks,
                layer._state_dict_pre_hooks,
            ):
                for key in [key for key, hook in hooks.items() if _is_fsdp_hook(hook)]:
                    del hooks[key]

    def _adapt(self, unit: Any) -> None:
        self._intercept(unit, f"unit {len(self._units)}")
        self._units.append(unit)
        unit._apply = nn.Module._apply.__get__(unit)
        unit.register_forward_pre_hook(self._note_unsharded)
        if self.on_cpu and self.placement.ranks > 1:
            unit.set_custom_all_gather(_AllGather(self.accelerator.clock))
            unit.set_custom_reduce_scatter(_ReduceScatter(self.accelerator.clock))

    @torch.compiler.disable
    def _note_unsharded(self, unit: nn.Module, _: Any) -> None:
        for module, key, name in self._places_in[unit]:
            if name not in self._unsharded and type(tensor := module._parameters[key]) is nn.Parameter:
                self._unsharded[name] = tensor
                if tensor.requires_grad:
                    tensor.register_post_accumulate_grad_hook(self._refuse_outside_backward)

    @torch.compiler.disable
    def _watch_outputs(self, root: nn.Module, _: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.register_hook(self._refuse_create_graph)

    def _refuse_create_graph(self, _: Tensor) -> None:
        if torch.is_grad_enabled():
            raise ShardwiseError(
                f"{self.name} frees the weights after a backward pass, so it cannot take one with create_graph=True, "
                "as a gradient penalty does. Use ddp.yaml."
            )

    def _after_inner_call(self, module: nn.Module) -> None:
        for layer, key, name in self._places_in[module]:  # its caller may read a weight of the block
            if isinstance(layer._parameters[key], DTensor):
                layer._parameters[key] = self.parameters[name]  # type: ignore[assignment]

    def _set_trainable(self, name: str, trainable: bool) -> None:
        super()._set_trainable(name, trainable)
        self._unsharded.pop(name, None)
        self.refresh_weights()  # FSDP looks at it when it gathers

    def _is_own(self, name: str, tensor: Tensor | None) -> bool:
        return tensor is self._unsharded.get(name, self.trained[name]) or super()._is_own(name, tensor)

    def _is_needed_in_module(self, own: Tensor) -> bool:
        return not isinstance(own, DTensor)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        super().add_optimizer(optimizer)
        if optimizer not in self._on_shards:
            is_sharded = [self.names[parameter] in self.trained for parameter in parameters_of(optimizer)]
            self._on_shards[optimizer] = any(is_sharded) and not optimizer.state and is_elementwise(optimizer)
        if self._on_shards[optimizer]:
            self._give_own_tensors(optimizer)
        for group in optimizer.param_groups:
            kinds = {isinstance(parameter, DTensor) for parameter in group["params"]}
            if "fused" in group and (False in kinds or isinstance(optimizer, torch.optim.SGD)):
                # DTensor has no rule for SGD's kernel, nor for a list of mixed kinds.
                group["fused"] = optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
            if "foreach" in group and len(kinds) > 1:
                group["foreach"] = False

    def local_parameters(self) -> int:
        return sum(shard.view(shard.tensor).numel() for shard in self.shards())

    # The step

    def backward(self, loss: Tensor, synchronise: bool, **kwargs: Any) -> None:
        with self._backward_pass():
            leaves = leaves_of(loss)
            gathered = [tensor for tensor in self._gathered if leaves is None or tensor in leaves]
            read_whole = self._agree_on_gradients(leaves, {self._gathered[tensor] for tensor in gathered})
            super().backward(loss, synchronise, **kwargs)
            for name in read_whole:  # as by a penalty on the weights
                total = torch.zeros(self.shapes[name], dtype=self.trained[name].dtype, device=self.accelerator.device)
                for tensor in gathered:
                    if self._gathered[tensor] == name and tensor.grad is not None:
                        total, tensor.grad = total + tensor.grad, None
                traffic.all_reduce(total)
                self._write_gradient(name, total / self.placement.ranks, add=True)

    def _agree_on_gradients(self, leaves: set[Tensor] | None, read_whole: set[str]) -> list[str]:
        """Give zeros to the parameters that only other ranks use, and name those that any rank used through a proxy.

        FSDP reduces the gradients that a rank has, so they must be the same on all.
        """
        names = list(self.trained)
        used = [leaves is None or self._unsharded.get(name) in leaves for name in names]
        trainable = [name in read_whole and self.trained[name].requires_grad for name in names]
        counts = torch.tensor([used, trainable], dtype=torch.int32, device="cpu")
        rendezvous.add_up_on_host(counts)
        users, readers = counts.tolist()
        for name, is_used, count in zip(names, used, users, strict=True):
            if count and not is_used and (tensor := self._unsharded.get(name)) is not None:
                dtype = getattr(tensor, "grad_dtype", None) or tensor.dtype
                tensor.grad = torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
        return [name for name, count in zip(names, readers, strict=True) if count]

    def _gradients(self, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        gradients = [self.trained.get(self.names.get(p, ""), p).grad for p in parameters]
        sharded = [gradient.to_local() for gradient in gradients if isinstance(gradient, DTensor)]
        return sharded, [gradient for gradient in gradients if not isinstance(gradient, DTensor | None)]

    def clip_by_norm(self, parameters: list[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return super().clip_by_norm(
            [self.parameters.get(self.names.get(p, ""), p) for p in parameters], max_norm, norm_type
        )

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        if not self._on_shards[optimizer]:
            return step()
        with self.updating():
            self.refresh_weights()  # after a forward pass without a backward pass, a model stays gathered
            return step()

    def zero_grad(self, owner: Optimizer | nn.Module, set_to_none: bool) -> None:
        for parameter in parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters():
            name = self.names.get(parameter, "")
            self._gradients_read.pop(name, None)
            own = self.trained.get(name, parameter)
            own.grad = None if set_to_none or own.grad is None else own.grad.detach().zero_()

    def shards_state(self, optimizer: Optimizer) -> bool:
        return self._on_shards[optimizer]

    # What proxies ask

    def whole_gradient(self, name: str) -> Tensor | None:
        if name not in self._gradients_read and self.trained[name].grad is not None:
            self._gradients_read[name] = rendezvous.ask(self._requests[name] + 1)
        return self._gradients_read.get(name)

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None:
            self.trained[name].grad = None
            self._gradients_read.pop(name, None)
        else:
            self._gradients_read[name] = gradient

    @torch.no_grad()
    def _write_gradient(self, name: str, whole: Tensor, add: bool = False) -> None:
        parameter = self.trained[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        own = parameter.grad.to_local()
        part = part_of(whole, self._shards[name], own).to(own.device)
        own.copy_(own + part if add else part)

    # The state

    def shards(self) -> Iterator[Shard]:
        for name, parameter in self.parameters.items():
            if name not in self.trained:
                yield Shard(name, parameter, replicated=True)
                continue
            rows, *row_shape = self.shapes[name]
            first_row = min(rows, self.placement.rank * ceil(rows / self.placement.ranks))
            yield Shard(name, self.trained[name], DTensor.to_local, start=first_row * prod(row_shape))  # type: ignore[arg-type]

    def state_shards(self, optimizer: Optimizer) -> Iterator[Shard]:
        if self._on_shards[optimizer]:
            return super().state_shards(optimizer)
        return (Shard(self.names[proxy], proxy, replicated=True) for proxy in parameters_of(optimizer))

    def refresh_weights(self) -> None:
        for unit in self._units:
            unit.reshard()


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """Return the module or, of a container without a forward pass, its members."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]


def _holds_all_uses(module: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    inside = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    return all(uses[parameter] == count for parameter, count in inside.items())


def _is_fsdp_hook(hook: Any) -> bool:
    return getattr(getattr(hook, "hook", hook), "__module__", "").startswith("torch.distributed.fsdp")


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
