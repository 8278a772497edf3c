"""DeepSpeed ZeRO, stages 1 to 3, with or without CPU offload."""

import copy
import logging
import os
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NoReturn

import accelerate
import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin, PartialState
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.backends.base import Backend, Shard
from shardwise.distributed.batching import BatchPlan
from shardwise.errors import ShardwiseError
from shardwise.launch.deepspeed_config import LOSS_SCALING
from shardwise.launch.settings import DTYPES

# These look at whole matrices, and ZeRO shows an optimizer flat slices.
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")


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


class _MovedGradient(Tensor):
    """A placeholder for `.grad` that raises when used. ZeRO leaves None there, which torch's clipping would skip."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ShardwiseError(
            "The script uses a parameter's .grad, as torch.nn.utils.clip_grad_norm_ does, but ZeRO keeps gradients "
            "elsewhere. Clip with accelerator.clip_grad_norm_, which returns the norm too, or use ddp.yaml."
        )


@cache
def _moved_gradient(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(_MovedGradient)


class ZeRO(Backend):
    """Trains with DeepSpeed's engine, driven directly: Accelerate steps it inside `backward`, too early to clip."""

    keeps_own_gradients = False
    counts_bytes = False
    needs_autocast = True
    scales_loss_itself = True

    def __init__(self, on_cpu: bool, config: dict[str, Any]) -> None:
        super().__init__(on_cpu)
        self._config = config
        zero = config["zero_optimization"]
        self.shards_parameters = zero["stage"] == 3
        self.name = f"zero{zero['stage']}" + (
            "_offload" if zero.keys() & {"offload_optimizer", "offload_param"} else ""
        )

    def start(self, precision: str) -> dict[str, Any]:
        config = self._config
        config["gradient_clipping"] = 0.0  # DeepSpeed's default is 1.0
        config["zero_force_ds_cpu_optimizer"] = False  # or offload replaces any optimizer by Adam
        config["train_micro_batch_size_per_gpu"] = 1  # until the loader is known
        if self.shards_parameters:  # or accelerator.save_model raises, once training is over
            config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        for name in DTYPES:
            config[name] = {"enabled": name == precision}
        config["fp16"] |= LOSS_SCALING
        if self.on_cpu:
            for section in config["zero_optimization"].values():
                if isinstance(section, dict):
                    section["pin_memory"] = False  # there is no device to copy to
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        # Accelerate refuses a precision in the YAML beside a JSON file, even when they agree. Ours are compared.
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
        if self.on_cpu:
            PartialState(backend="gloo")  # left to itself, Accelerate finds no backend and runs each rank alone
        self._plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
        return {"deepspeed_plugin": self._plugin}

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._plugin.deepspeed_config.items() if key != "steps_per_print"}

    def before_prepare(
        self, accelerator: accelerate.Accelerator, model: nn.Module, optimizer: Optimizer, plan: BatchPlan | None
    ) -> None:
        super().before_prepare(accelerator, model, optimizer, plan)
        if (kind := type(optimizer).__name__) in _NOT_ELEMENTWISE:
            raise ShardwiseError(f"{kind} needs whole parameters, and {self.name} cuts them. Use ddp.yaml.")
        accumulation = plan.accumulation if plan else accelerator.gradient_accumulation_steps
        self._plugin.deepspeed_config["gradient_accumulation_steps"] = accumulation
        self._plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = plan.micro_batch_size if plan else 1
        accelerator.gradient_accumulation_steps = accumulation

    def to_prepare(self) -> tuple[nn.Module, Optimizer]:
        # DeepSpeed deletes empty groups, after which a scheduler would set each group to another's rate.
        optimizer = self.optimizer
        if not all(group["params"] for group in optimizer.param_groups):
            optimizer = copy.copy(optimizer)  # shares the state and the groups themselves
            optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        return self.module, optimizer

    def after_prepare(self, model: nn.Module, optimizer: AcceleratedOptimizer) -> None:
        self.engine: Any = model
        super().after_prepare(model, optimizer)
        if self.shards_parameters and self.accelerator.compiles:
            # Stage 3 hooks the modules inside a compiled block too, and Dynamo fails on its bookkeeping.
            for module in self.module.modules():
                for hooks in (module._forward_pre_hooks, module._forward_hooks):
                    hooks.update({key: torch.compiler.disable(hook) for key, hook in hooks.items()})

    def _is_wrapped(self) -> bool:
        import deepspeed

        return isinstance(self.engine, deepspeed.DeepSpeedEngine) and self.engine.zero_optimization()

    def local_parameters(self) -> int:
        if not self.shards_parameters:
            return super().local_parameters()
        return sum(p.ds_numel if p.ds_persist else p.ds_tensor.ds_numel for p in self.parameters.values())

    # The step

    def backward(self, loss: Tensor, is_last: bool, **kwargs: Any) -> None:
        self._unmark_gradients()
        self.engine.set_gradient_accumulation_boundary(is_last)
        self.engine.backward(loss, scale_wrt_gas=False, **kwargs)
        if is_last:
            for parameter in self.parameters.values():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = _moved_gradient(parameter.shape, parameter.dtype, parameter.device)

    def _unmark_gradients(self) -> None:
        for parameter in self.parameters.values():
            if isinstance(parameter.grad, _MovedGradient):
                parameter.grad = None

    def clip(self, max_norm: float) -> None:
        self.engine.optimizer.clip_grad = max_norm

    def clip_and_measure(self, parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        if norm_type != 2 or any(p.requires_grad for p in set(self.parameters.values()) - set(parameters)):
            raise ShardwiseError(f"{self.name} can clip only the whole model's gradient, by its 2-norm.")
        self._unmark_gradients()
        self.clip(max_norm)
        zero = self.engine.optimizer
        if self.shards_parameters:
            norms = [torch.as_tensor(norm, device=self.accelerator.device) for norm in zero._get_norm_groups()]
            return torch.stack(norms).norm() / zero.loss_scale
        return zero.scaled_global_norm() / zero.loss_scale

    def step(self) -> None:
        self._unmark_gradients()
        self.engine.step()
        self._close_step()

    def _close_step(self) -> None:
        self.clip(0.0)
        if self.engine.optimizer.overflow and not self.engine.fp16_enabled():
            # DeepSpeed would skip the step and train on, where the other backends meet a NaN and stop.
            raise FloatingPointError("the gradient is not finite")

    def zero_grad(self, set_to_none: bool) -> None:
        """Do nothing: the engine clears gradients as it steps."""

    # The state

    def shards(self) -> Iterator[Shard]:
        trained = {name for group in self.group_names for name in group}
        for name, parameter in self.parameters.items():
            if self.shards_parameters:
                yield self._partition(name, parameter, name in trained and parameter.requires_grad)
            elif not hasattr(parameter, "_hp_mapping"):
                yield Shard(name, parameter, replicated=True)
            elif mapping := parameter._hp_mapping:
                (tensor,) = self.engine.optimizer.optimizer.param_groups[mapping.param_group_index]["params"]
                view = partial(_narrow, mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel)
                yield Shard(name, tensor, view, start=mapping.lp_fragment_address.start)

    def _partition(self, name: str, parameter: Any, trained: bool) -> Shard:
        """Return a parameter's stage 3 shard, without the padding up to a multiple of the ranks."""
        size = parameter.ds_tensor.ds_numel
        start = min(parameter.ds_numel, dist.get_rank() * size)
        tensor, offset = parameter.ds_tensor, 0
        if trained:
            zero = self.engine.optimizer
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            tensor = zero.fp32_partitioned_groups_flat[group]
        return Shard(name, tensor, partial(_narrow, offset, min(size, parameter.ds_numel - start)), start=start)

    def refresh_weights(self) -> None:
        zero = self.engine.optimizer
        if not self.shards_parameters:
            zero.update_lp_params()
            return
        zero._partition_all_parameters()
        for group in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)

    def loss_scale(self) -> dict[str, Any] | None:
        scaler = self.engine.optimizer.loss_scaler
        if not scaler.dynamic:
            return None
        good_steps = (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window
        return {"scale": scaler.cur_scale, "good_steps": good_steps}

    def set_loss_scale(self, scale: float, good_steps: int) -> None:
        scaler = self.engine.optimizer.loss_scaler
        if scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, good_steps, -1


def _narrow(start: int, length: int, flat: Tensor) -> Tensor:
    return flat.narrow(0, start, length)
