"""DeepSpeed ZeRO, stages 1 to 3, with or without CPU offload."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from shardwise.backends.base import Backend, Shard, parameters_of
from shardwise.backends.sharded import _serve, is_elementwise, part_of
from shardwise.backends.zero_engine import ZeroEngine
from shardwise.backends.zero_gradients import ZeroGradients
from shardwise.distributed import collectives, rendezvous, traffic
from shardwise.errors import ShardwiseError
from shardwise.utils.autograd import leaves_of


def import_deepspeed(on_cpu: bool) -> None:
    """Import DeepSpeed quietly, without the slow set-up of features that are never used."""
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Otherwise start-up spends minutes compiling a shared-memory op that training never calls.
    deepspeed.ops.__compatible_ops__.pop("deepspeed_shm_comm", None)
    # Every engine imports Muon's kernels, and wrapping them for compilation imports Inductor. Muon is refused.
    deepspeed.runtime.compiler.compile = lambda: lambda function: function
    if on_cpu:
        # DeepSpeed wants fp16 instructions, but torch has fp16 kernels for every CPU.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True


class ZeRO(ZeroEngine):
    """Trains one model. DeepSpeed's engine partitions it, runs its passes and reduces its gradients.

    The script's optimizer then steps on this rank's piece of each parameter. The engine would step on one flat tensor,
    which has no gradient of None and only one count of steps. Any other model stays whole on each rank.
    """

    def forget(self) -> None:
        super().forget()
        self._pieces: dict[str, Shard] = {}
        self._is_cut = False
        self._reached: set[str] = set()  # by the current backward pass

    # Preparing

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if self.engine is not None:
            self._refuse(
                "prepare a second optimizer, or call add_param_group after accelerator.prepare",
                "Give one optimizer all the groups first",
            )
        held = set(parameters_of(optimizer))
        module = next((module for module in self.modules.values() if held <= set(module.parameters())), None)
        if module is None:
            self._refuse(
                "prepare an optimizer whose parameters are not all in one prepared model", "Put them in one module"
            )
        if not is_elementwise(optimizer):
            self._refuse(f"train with {type(optimizer).__name__}, which needs whole parameters")
        if optimizer.state and not isinstance(optimizer, torch.optim.Adagrad):  # whose constructor makes it
            self._refuse("prepare an optimizer that already has state", "Resume with accelerator.load_state")
        super().add_optimizer(optimizer)
        self._check_shardable(module)
        self._start_engine(module, optimizer)

    def _start_engine(self, module: nn.Module, optimizer: Optimizer) -> None:
        places = self._find_places(module)
        own = {self.names[p]: nn.Parameter(p.data.contiguous(), p.requires_grad) for p in module.parameters()}
        for layer, key, name in places:
            setattr(layer, key, own[name])
        self._optimized = {name for group in self.group_names[optimizer] for name in group if own[name].requires_grad}
        for_engine = copy.copy(optimizer)  # which rewrites its groups, and never steps it
        for_engine.state = type(optimizer.state)(dict)
        for_engine.param_groups = [
            group | {"params": [own[self.names[p]] for p in group["params"]]} for group in optimizer.param_groups
        ]
        self._build_engine(module, for_engine)
        self.engine.gradient_accumulation_steps = lambda: 1  # or it divides what torch.autograd.grad returns
        self._make_proxies(places)
        self._cut_pieces(optimizer)
        rendezvous.serve_with(_serve)  # gradients are gathered on every stage
        for name in self._optimized:
            own[name].register_hook(partial(self._on_gradient, name))
        self._norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        for name, layer in module.named_modules():
            if layer is module or any(True for _ in layer.parameters()):
                self._intercept(
                    layer, name, self._call_model if layer is module else partial(self._call_part, layer, name)
                )
            if self.shards_parameters and self.accelerator.compiles:
                # Stage 3 hooks the modules inside a compiled block too, and Dynamo fails on its bookkeeping.
                for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
                    hooks.update({key: torch.compiler.disable(hook) for key, hook in hooks.items()})

    def _cut_pieces(self, optimizer: Optimizer) -> None:
        """Make a parameter of this rank's part of each float32 weight, in the engine's memory."""
        for name, shard in self._shards.items():
            if name in self._optimized and len(part := shard.view(shard.tensor.detach())):
                self._pieces[name] = Shard(name, nn.Parameter(part), start=shard.start)
        for parameter in list(optimizer.state):  # Adagrad's
            state = optimizer.state.pop(parameter)
            if piece := self._pieces.get(self.names[parameter]):
                total = part_of(state["sum"], piece, piece.tensor).to(piece.tensor, copy=True)
                optimizer.state[piece.tensor] = state | {"sum": total}
        self._is_cut = True
        self._held = ZeroGradients(self.engine, self.trained, self._pieces, self.accelerator.device)

    def _call_model(self, *args: Any, **kwargs: Any) -> Any:
        if self._held.names and self.accelerator.syncs_batchnorm and any(layer.training for layer in self._norms):
            rendezvous.meet()  # a rank may be asking for a gradient, and BatchNorm communicates
        output = self.engine(*args, **kwargs)
        for tensor in set(filter(torch.is_tensor, tree_leaves(output))) if self.shards_parameters else ():
            if tensor.grad_fn:
                tensor.register_hook(partial(self._on_output_gradient, count()))
        return output

    def _on_output_gradient(self, passes: Iterator[int], _: Tensor) -> None:
        """Stage 3 gathers the weights for one backward pass of each forward pass, and only in the engine's."""
        self._require_backward("zero2.yaml or ddp.yaml")
        if next(passes):
            self._refuse(
                "take a second backward pass through one forward pass (retain_graph=True)",
                "Add the losses up for one accelerator.backward",
                "zero2.yaml or ddp.yaml",
            )

    def _call_part(self, layer: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in layer.parameters()):
            self._refuse(
                f"call the submodule {name} with gradients outside the prepared model's forward",
                "Move the call into forward or under torch.no_grad()",
            )
        return layer(*args, **kwargs)

    # What proxies ask

    def _set_trainable(self, name: str, trainable: bool) -> None:
        self._refuse(f"change requires_grad of {name} after accelerator.prepare", "Set it before")

    def _has_gradient(self, name: str) -> bool:
        if name not in self._optimized and self.trained[name].requires_grad:
            self._refuse(
                f"read or clip the gradient of {name}, which the prepared optimizer does not train",
                "Freeze it before accelerator.prepare",
            )
        return name in self._held.names

    def whole_gradient(self, name: str) -> Tensor | None:
        if name not in self._gradients_read and self._has_gradient(name):
            self._gradients_read[name] = rendezvous.ask(self._requests[name] + 1)
        return self._gradients_read.get(name)

    def gather(self, name: str, of_gradient: bool = False) -> Tensor:
        if not of_gradient:
            return super().gather(name)
        self._held.collect()
        with torch.inference_mode(False):
            whole = torch.zeros(self.shapes[name], dtype=torch.float32, device=self.accelerator.device)
            for part in self._held.parts([name]):
                part_of(whole, self._pieces[name], part).copy_(part)
            traffic.all_reduce(whole)
        return whole

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.whole_gradient(name)  # which collects it, or the engine would add its own later
            self._gradients_read[name] = gradient
        elif name in self._held.names or name in self._gradients_read:
            with self._with_gradients():
                self._held.write(name, None)

    def _write_gradient(self, name: str, whole: Tensor) -> None:
        if name in self._optimized:
            self._held.write(name, whole)

    # The step

    @contextmanager
    def _with_gradients(self) -> Iterator[None]:
        """Enter `updating` on all ranks, with the gradients collected."""
        self._serve_requests()
        with self.updating():
            self._held.collect()
            yield

    def _serve_requests(self) -> None:
        if not self.shards_parameters:  # or `updating` does it
            collectives.before_collective()

    def backward(self, loss: Tensor, synchronise: bool, **kwargs: Any) -> None:
        if self.engine is None:
            self._refuse("call accelerator.backward without a prepared optimizer", "Prepare one with the model")
        if unknown := sorted(kwargs.keys() - {"retain_graph"}):
            self._refuse(f"call accelerator.backward({unknown[0]}=...)", "Leave the argument out")
        calls, self._reached = self._calls, set()
        self._serve_requests()
        with self._backward_pass(), self._averager.backward_pass(synchronise, self.current_loss_scale):
            leaves = leaves_of(loss)
            gathered = {tensor: name for tensor, name in self._gathered.items() if leaves is None or tensor in leaves}
            own = {name for name in self._optimized if leaves is None or self.trained[name] in leaves}
            used, read_whole, in_lockstep = self._agree_on_gradients(own, set(gathered.values()), calls)
            # Reentrant checkpointing hides its part of the graph, so there the hooks tell what was used.
            self._held.backward(loss, self._reached if leaves is None else used, synchronise, in_lockstep, **kwargs)
            if leaves is None and not self._agree_on_gradients(self._reached, set(), 0)[2]:
                self._refuse(
                    "use a parameter on only some ranks under reentrant checkpointing",
                    "Give torch.utils.checkpoint use_reentrant=False",
                )
            for name in sorted(read_whole):  # as by a penalty on the weights
                total = torch.zeros(self.shapes[name], dtype=torch.float32, device=self.accelerator.device)
                for tensor in gathered:
                    if gathered[tensor] == name and tensor.grad is not None:
                        total, tensor.grad = total + tensor.grad, None
                self._held.add(name, total)
            if read_whole:
                self._held.check_overflow()
        self._is_unreduced = not synchronise

    def _on_gradient(self, name: str, _: Tensor) -> None:
        self._require_backward("ddp.yaml")
        self._reached.add(name)

    def _require_backward(self, others: str) -> None:
        if not self._in_backward:
            raise ShardwiseError(
                f"Under {self.name}, a script cannot call loss.backward() or torch.autograd.grad on the prepared "
                f"model. Call accelerator.backward(loss). For torch.autograd.grad, use {others}."
            )

    def _agree_on_gradients(self, used: set[str], read_whole: set[str], calls: int) -> tuple[set[str], set[str], bool]:
        """Return the parameters that any rank uses, those that any uses through a proxy, and whether all do alike."""
        names, mark, ranks = sorted(self._optimized), calls % 2**31, self.placement.ranks
        rows = [[mark, *(name in chosen for name in names)] for chosen in (used, read_whole)]
        rendezvous.add_up_on_host(counts := torch.tensor(rows, dtype=torch.int64, device="cpu"))
        (marks, *users), (_, *readers) = counts.tolist()
        uneven = [name for name, number in zip(names, users, strict=True) if 0 < number < ranks]
        if uneven and self.shards_parameters:
            self._refuse(
                f"call accelerator.backward on a loss that uses {uneven[0]} on only some ranks",
                "Use it on all, if need be times zero",
                "zero2.yaml or ddp.yaml",
            )
        return set(compress(names, users)), set(compress(names, readers)), not uneven and marks == mark * ranks

    def _gradients(self, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        names = [self.names.get(parameter, "") for parameter in parameters]
        others = [p for p, name in zip(parameters, names, strict=True) if name not in self.trained]
        sharded = [name for name in names if name in self.trained and self._has_gradient(name)]
        return self._held.parts(sharded), super()._gradients(others)[1]

    def clip_in_step(self, optimizer: Optimizer, max_norm: float) -> None:
        if self.is_pipeline:  # whose engine takes the step
            self.engine.optimizer.clip_grad = max_norm
        else:
            super().clip_in_step(optimizer, max_norm)

    def clip_by_norm(self, parameters: list[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        if norm_type != 2:
            return super().clip_by_norm(parameters, max_norm, norm_type)
        with self._with_gradients():
            return super().clip_by_norm(parameters, max_norm)

    def clip_by_value(self, parameters: list[Tensor], limit: float) -> None:
        with self._with_gradients():
            super().clip_by_value(parameters, limit)

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        if self.is_pipeline:
            return None
        with self._with_gradients():
            zero, groups = self.engine.optimizer, optimizer.param_groups
            zero.overflow = self._held.overflowed and bool(self._held.names)
            zero._update_scale(zero.overflow)
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or its scheduler warns
            if zero.overflow:
                return None
            proxies = [group["params"] for group in groups]
            for group, names in zip(groups, self.group_names[optimizer], strict=True):
                group["params"] = [self._pieces[name].tensor for name in names if name in self._pieces]
            try:
                result = step()
            finally:
                for group, given in zip(groups, proxies, strict=True):
                    group["params"] = given
            self.refresh_weights()
        return result

    def zero_grad(self, owner: Optimizer | nn.Module, set_to_none: bool) -> None:
        parameters = parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()
        if not (names := [name for p in parameters if (name := self.names.get(p, "")) in self.trained]):
            Backend.zero_grad(self, owner, set_to_none)
        elif self._held.names or self._gradients_read:
            with self._with_gradients():
                for name in names if set_to_none else ():
                    self._held.write(name, None)
                for part in self._held.parts(names):
                    part.zero_()

    def shards(self) -> Iterator[Shard]:
        for shard in super().shards():
            if not (self._is_cut and shard.name in self._optimized):
                yield shard
            elif shard.name in self._pieces:
                yield self._pieces[shard.name]
