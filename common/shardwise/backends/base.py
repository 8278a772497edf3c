"""The interface of every backend, and its implementation on one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.distributed import traffic
from shardwise.distributed.batching import Placement
from shardwise.distributed.compression import Reducer
from shardwise.kernels.norms import squared_norm
from shardwise.models.layers import LayerPlan, LayerStack


def _whole(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Shard:
    """The part of one parameter that this rank owns. On every backend it is one run of elements in row-major order."""

    name: str
    tensor: Tensor
    """The tensor that the optimizer updates and keys its state by: the parameter, or a flat float32 partition."""
    view: Callable[[Tensor], Tensor] = _whole
    """Cuts this part out of `tensor`, or out of optimizer state of the same shape."""
    start: int = 0
    replicated: bool = False


class Backend:
    """Trains on one process. The other backends override what they do differently.

    Tensors are known by name. The first model's have their own names, a later one's start with `model1:` and so on,
    and those that only an optimizer holds are `extra:0` and so on.
    """

    name = "single"
    shards_parameters = False
    keeps_own_gradients = True
    """Whether a rank can read its own gradient before it is summed with the others'."""
    counts_bytes = True
    """Whether all of a step's traffic goes through `shardwise.distributed.traffic`."""
    is_pipeline = False
    scales_loss_itself = False
    is_updating = False
    accelerator: Any

    def __init__(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu
        self.placement = Placement()
        self.reducer = Reducer()
        """Used by DDP alone. Every backend has one, so that a compressed run's checkpoint resumes on all."""
        self.forget()

    def forget(self) -> None:
        """Drop all that has been prepared."""
        self.modules: dict[str, nn.Module] = {}
        """The script's models, by the prefix of their tensors' names."""
        self.optimizers: list[Optimizer] = []
        self.parameters: dict[str, Tensor] = {}
        """The script's own objects."""
        self.names: dict[Tensor, str] = {}
        """Also has the tensors that the backend trains in their place."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.aliases: dict[str, str] = {}
        """The further names of tied parameters."""
        self.buffer_shapes: dict[str, tuple[int, ...]] = {}
        self.group_names: dict[Optimizer, list[list[str]]] = {}

    def start(self, precision: str) -> dict[str, Any]:
        """Do what must precede Accelerate's constructor, and return arguments for it."""
        return {"cpu": self.on_cpu}

    def settings(self) -> dict[str, Any]:
        """Return the backend's own resolved configuration, for the record."""
        return {}

    def build(self, plans: Sequence[LayerPlan], seed: int, calls_per_step: int) -> LayerStack:
        """Build the layers that this rank holds."""
        return LayerStack(plans, seed)

    # Preparing

    def add_model(self, module: nn.Module, blocks: list[nn.Module], to_device: bool) -> None:
        """Prepare a model in place. `blocks` are the modules that may be sharded as one."""
        prefix = f"model{len(self.modules)}:" if self.modules else ""
        self.modules[prefix] = module
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter in self.names:
                self.aliases[prefix + name] = self.names[parameter]
            else:
                self._register(prefix + name, parameter)
        saved = module.state_dict(keep_vars=True)
        buffers = module.named_buffers(remove_duplicate=False)
        self.buffer_shapes |= {prefix + name: tuple(buffer.shape) for name, buffer in buffers if name in saved}
        self._place(module, blocks, to_device)

    def _place(self, module: nn.Module, blocks: list[nn.Module], to_device: bool) -> None:
        if to_device and not self.accelerator.verify_device_map(module):
            module.to(self.accelerator.device)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Prepare an optimizer in place, after its models. Call it again when the optimizer has gained a group."""
        if optimizer not in self.group_names:
            self.optimizers.append(optimizer)
        for parameter in parameters_of(optimizer):
            if parameter not in self.names:
                self._register(f"extra:{sum(name.startswith('extra:') for name in self.parameters)}", parameter)
                self._place_extra(parameter)
        self.group_names[optimizer] = [[self.names[p] for p in group["params"]] for group in optimizer.param_groups]
        if isinstance(optimizer, torch.optim.SGD):
            # Left to skip an overflowing first step itself, fused SGD keeps uninitialised memory as its momentum.
            optimizer._step_supports_amp_scaling = False

    def _place_extra(self, parameter: Tensor) -> None:
        """Take on a tensor that belongs to no prepared model."""

    def _register(self, name: str, parameter: Tensor) -> None:
        self.parameters[name], self.names[parameter] = parameter, name
        self.shapes[name] = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)

    def callable_model(self, module: nn.Module) -> nn.Module:
        """Return what the script is to call in place of a prepared model."""
        return module

    def buffers(self) -> dict[str, Tensor]:
        """Return this rank's saved buffers by name."""
        return {
            prefix + name: buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(remove_duplicate=False)
            if prefix + name in self.buffer_shapes
        }

    def replicated_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that every rank holds whole and updates by itself."""
        return self.parameters

    def local_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    # The step

    def backward(self, loss: Tensor, synchronise: bool, **kwargs: Any) -> None:
        """Add this rank's gradient. With `synchronise`, leave the mean over the ranks."""
        scaler = self.accelerator.scaler
        (scaler.scale(loss) if scaler else loss).backward(**kwargs)

    def complete_gradients(self) -> None:
        """Reduce what backward passes without `synchronise` have left."""

    def current_loss_scale(self) -> float:
        """Return what `backward` multiplies the loss by, on the backends that leave that to Accelerate's scaler."""
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1.0

    def clip_by_norm(self, parameters: list[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip unscaled gradients by their global norm, and return that norm."""
        if norm_type != 2:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        with self.updating(), torch.no_grad():
            sharded, replicated = self._gradients(parameters)
            squared = squared_norm(sharded, self.accelerator.device)
            if not self.keeps_own_gradients:
                traffic.all_reduce(squared)
            norm = (squared + squared_norm(replicated, self.accelerator.device)).sqrt().float()
            factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # a NaN spreads, and stops the run
            if not (factor.is_cpu and factor == 1):
                for gradients in filter(None, (sharded, replicated)):  # offload keeps them on different devices
                    torch._foreach_mul_(gradients, factor.to(gradients[0].device))
        return norm

    def clip_in_step(self, optimizer: Optimizer, max_norm: float) -> None:
        """Clip an optimizer's gradients for its coming step."""
        self.accelerator.unscale_gradients(optimizer)
        self.clip_by_norm(parameters_of(optimizer), max_norm)

    def clip_by_value(self, parameters: list[Tensor], limit: float) -> None:
        with self.updating(), torch.no_grad():
            for gradients in self._gradients(parameters):
                for gradient in gradients:
                    gradient.clamp_(-limit, limit)

    def _gradients(self, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return this rank's part of the sharded gradients, and the whole ones."""
        return [], [parameter.grad for parameter in parameters if parameter.grad is not None]

    def updating(self) -> AbstractContextManager[Any]:
        """Return the context in which the backend's own tensors may be read and written. All ranks enter it."""
        return nullcontext()

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """Update the weights. `step` is the optimizer's own, with its closure and the loss scaler."""
        return step()

    def step_was_skipped(self) -> bool:
        """Return whether the backend's own loss scaler skipped the latest step."""
        return False

    def zero_grad(self, owner: Optimizer | nn.Module, set_to_none: bool) -> None:
        type(owner).zero_grad(owner, set_to_none)  # type: ignore[arg-type]

    def shards_state(self, optimizer: Optimizer) -> bool:
        """Return whether a rank holds only its own part of an optimizer's state."""
        return False

    # The state, for checkpoints

    def shards(self) -> Iterator[Shard]:
        """Yield this rank's part of each parameter. Use them inside `updating`."""
        for name, parameter in self.parameters.items():
            yield Shard(name, parameter, replicated=True)

    def state_shards(self, optimizer: Optimizer) -> Iterator[Shard]:
        """Yield the parts by which an optimizer keeps its state."""
        names = {name for group in self.group_names[optimizer] for name in group}
        return (shard for shard in self.shards() if shard.name in names)

    def refresh_weights(self) -> None:
        """Bring the copies that the forward pass reads up to date, after the shards were written to."""

    def whole_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """Return a model's state dict with whole tensors. All ranks call this."""
        return module.state_dict()

    def loss_scale(self) -> dict[str, Any] | None:
        if not (scaler := self.accelerator.scaler):
            return None
        state = scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]}

    def set_loss_scale(self, scale: float, good_steps: int) -> None:
        if scaler := self.accelerator.scaler:
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": good_steps})


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
