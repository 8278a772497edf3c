"""The interface of every backend, implemented for one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.distributed.batching import BatchPlan, Placement
from shardwise.distributed.compression import Reducer
from shardwise.errors import ShardwiseError
from shardwise.kernels.norms import clip_gradients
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
    """Cuts this part out of the tensor, or out of optimizer state shaped like the tensor."""
    start: int = 0
    replicated: bool = False


class Backend:
    """Trains on one process. The other backends override what they do differently."""

    name = "single"
    shards_parameters = False
    keeps_own_gradients = True
    """Whether a rank can read its own gradient before it is summed with the others'."""
    counts_bytes = True
    """Whether all of a step's traffic goes through `shardwise.distributed.traffic`."""
    needs_autocast = False
    """Whether Accelerate leaves the forward pass without autocast under mixed precision."""
    is_pipeline = False
    """Whether the backend runs a batch's forward and backward passes itself, as the pipeline does."""

    def __init__(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu
        self.placement = Placement()
        self.reducer = Reducer()
        """Used by DDP alone. Every backend has one, so that a compressed run's checkpoint resumes on all."""

    def start(self, precision: str) -> dict[str, Any]:
        """Do what must precede Accelerate's constructor, and return arguments for it."""
        return {"cpu": self.on_cpu}

    def settings(self) -> dict[str, Any]:
        """Return the backend's own resolved configuration, for launch.yaml."""
        return {}

    def build(self, plans: Sequence[LayerPlan], seed: int, calls_per_step: int) -> LayerStack:
        """Build the layers that this rank holds."""
        return LayerStack(plans, seed)

    def before_prepare(
        self, accelerator: accelerate.Accelerator, model: nn.Module, optimizer: Optimizer, plan: BatchPlan | None
    ) -> None:
        """Record the model's names and shapes before it is wrapped, and refuse what the backend cannot train."""
        self.accelerator, self.module, self.optimizer = accelerator, model, optimizer
        names = {parameter: name for name, parameter in model.named_parameters()}
        self.shapes = {name: tuple(parameter.shape) for parameter, name in names.items()}
        self.aliases = {
            name: names[p] for name, p in model.named_parameters(remove_duplicate=False) if name != names[p]
        }
        self.buffer_names = [name for name in model.state_dict() if name not in self.shapes | self.aliases]
        self.buffer_shapes = {name: tuple(model.get_buffer(name).shape) for name in self.buffer_names}
        if any(p not in names for group in optimizer.param_groups for p in group["params"]):
            raise ShardwiseError("The optimizer holds a tensor that is not a parameter of the prepared model.")
        self.group_names = [[names[p] for p in group["params"]] for group in optimizer.param_groups]
        for parameter, name in names.items():
            if parameter.is_complex():
                raise ShardwiseError(
                    f"Parameter {name} is complex, which FSDP and ZeRO reject or train without its imaginary part. "
                    "Store it as reals with an axis of 2, and call torch.view_as_complex in forward."
                )
        if accelerator.mixed_precision == "fp16" and self.on_cpu and not self.scales_loss_itself:
            # Accelerate ignores fp16 on a CPU and trains in float32.
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
        if isinstance(optimizer, torch.optim.SGD):
            # Left to skip an overflowing first step itself, fused SGD keeps uninitialised memory as its momentum.
            optimizer._step_supports_amp_scaling = False

    def to_prepare(self) -> tuple[nn.Module, Optimizer]:
        """Return the model and optimizer for Accelerate to wrap."""
        return self.module, self.optimizer

    def after_prepare(self, model: nn.Module, optimizer: AcceleratedOptimizer) -> None:
        """Keep the wrapped model and optimizer, and check that Accelerate did wrap them."""
        self.model, self._stock_optimizer = model, optimizer
        self.parameters: dict[str, Any] = dict(self.module.named_parameters())
        if not self._is_wrapped():
            raise ShardwiseError(f"The config asks for {self.name}, but the model was not wrapped for it.")

    def _is_wrapped(self) -> bool:
        return True

    def local_parameters(self) -> int:
        """Count the parameter elements that this rank holds."""
        return sum(parameter.numel() for parameter in self.parameters.values())

    # The step

    scales_loss_itself = False

    def accumulating(self) -> AbstractContextManager[Any]:
        """Return the context for a micro-batch that is not its batch's last."""
        return nullcontext()

    def backward(self, loss: Tensor, is_last: bool, **kwargs: Any) -> None:
        scaler = self.accelerator.scaler
        (scaler.scale(loss) if scaler else loss).backward(**kwargs)

    def current_loss_scale(self) -> float:
        """Return what `backward` multiplies the loss by, on the backends that use Accelerate's scaler."""
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1.0

    def clip(self, max_norm: float) -> None:
        self.clip_and_measure(list(self.parameters.values()), max_norm, 2)

    def clip_and_measure(self, parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Clip the gradient, and return its norm before clipping."""
        gradients = [self._own_part(p.grad) for p in parameters if p.grad is not None]
        if norm_type != 2 or not gradients or not gradients[0].is_cpu:
            return accelerate.Accelerator.clip_grad_norm_(self.accelerator, parameters, max_norm, norm_type)
        self.accelerator.unscale_gradients()
        return clip_gradients(gradients, max_norm, self.shards_parameters)

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor

    def step(self) -> None:
        if self.accelerator.scaler:
            self._stock_optimizer.step()
        else:  # Accelerate's wrapper searches the import path twice in every step
            self.optimizer.step()

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    # The state, for checkpoints

    def shards(self) -> Iterator[Shard]:
        """Yield this rank's part of each parameter."""
        for name, parameter in self.parameters.items():
            yield Shard(name, parameter, replicated=True)

    def refresh_weights(self) -> None:
        """Update the copies that the forward pass reads, after the shards were written to."""

    def loss_scale(self) -> dict[str, Any] | None:
        """Return the state of fp16 loss scaling, in one form for all backends, or None without it."""
        if not (scaler := self.accelerator.scaler):
            return None
        state = scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]}

    def set_loss_scale(self, scale: float, good_steps: int) -> None:
        if scaler := self.accelerator.scaler:
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": good_steps})
