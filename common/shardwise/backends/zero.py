"""DeepSpeed ZeRO, stages 1 to 3, with or without CPU offload."""

import copy
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import accelerate
import torch
from accelerate import DeepSpeedPlugin, PartialState
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.backends.base import Backend, Shard, parameters_of
from shardwise.backends.sharded import Sharded, is_elementwise, leaves_of, part_of
from shardwise.errors import ShardwiseError
from shardwise.launch.deepspeed_config import LOSS_SCALING
from shardwise.launch.settings import DTYPES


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


class ZeRO(Sharded):
    """Trains one model with DeepSpeed's engine, driven directly: Accelerate steps it too early to clip.

    The engine is built when the optimizer is prepared. Any other model stays whole on each rank.
    """

    counts_bytes = False
    scales_loss_itself = True

    def __init__(self, on_cpu: bool, config: dict[str, Any]) -> None:
        super().__init__(on_cpu)
        self._config = config
        zero = config["zero_optimization"]
        self.shards_parameters = zero["stage"] == 3
        self.name = f"zero{zero['stage']}" + (
            "_offload" if zero.keys() & {"offload_optimizer", "offload_param"} else ""
        )

    def forget(self) -> None:
        super().forget()
        self.engine: Any = None
        self._has_gradients = self._is_reduced = False

    def start(self, precision: str) -> dict[str, Any]:
        config = self._config
        config["gradient_clipping"] = 0.0  # DeepSpeed's default is 1.0
        config["zero_force_ds_cpu_optimizer"] = False  # or offload replaces any optimizer by Adam
        config["train_micro_batch_size_per_gpu"] = 1  # until the loader is known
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

    # Preparing

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if self.engine is not None:
            self._refuse("a second optimizer, or a group that is added after accelerator.prepare")
        held = set(parameters_of(optimizer))
        module = next((module for module in self.modules.values() if held <= set(module.parameters())), None)
        if module is None:
            self._refuse("an optimizer of anything but the parameters of one prepared model")
        if not is_elementwise(optimizer):
            self._refuse(f"{type(optimizer).__name__}, which needs whole parameters,")
        if optimizer.state and not isinstance(optimizer, torch.optim.Adagrad):  # whose constructor makes it
            self._refuse("an optimizer that has state before accelerator.prepare")
        super().add_optimizer(optimizer)
        self._check_shardable(module)
        self._start_engine(module, optimizer)

    def _start_engine(self, module: nn.Module, optimizer: Optimizer) -> None:
        places = self._find_places(module)
        own = {self.names[p]: nn.Parameter(p.data.contiguous(), p.requires_grad) for p in module.parameters()}
        for layer, key, name in places:
            setattr(layer, key, own[name])
        for group in optimizer.param_groups:
            group["params"][:] = [own[self.names[parameter]] for parameter in group["params"]]
        for parameter in list(optimizer.state):
            optimizer.state[own[self.names[parameter]]] = optimizer.state.pop(parameter)
        self._optimized = {name for group in self.group_names[optimizer] for name in group if own[name].requires_grad}
        self._build_engine(module, optimizer)
        self._make_proxies(places)
        for name in self._optimized:
            own[name].register_hook(self._refuse_outside_backward)
        for name, layer in module.named_modules():
            if layer is module or any(True for _ in layer.parameters()):
                self._intercept(layer, name, self.engine if layer is module else partial(self._call_part, layer, name))
            if self.shards_parameters and self.accelerator.compiles:
                # Stage 3 hooks the modules inside a compiled block too, and Dynamo fails on its bookkeeping.
                for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
                    hooks.update({key: torch.compiler.disable(hook) for key, hook in hooks.items()})

    def _build_engine(self, module: nn.Module, optimizer: Optimizer, accumulation: int | None = None) -> None:
        accelerator = self.accelerator
        plan = accelerator.loaders[0].plan if accelerator.loaders else None
        batches = accelerator.gradient_accumulation_steps
        accumulation = accumulation or batches * (max(1, plan.accumulation) if plan else 1)
        self._plugin.deepspeed_config["gradient_accumulation_steps"] = accumulation
        self._plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = max(1, plan.micro_batch_size) if plan else 1
        # DeepSpeed fails on a frozen group and deletes an empty one, after which a scheduler would mix up the rates.
        trained = copy.copy(optimizer)  # shares the state and the groups themselves
        trained.param_groups = [g for g in optimizer.param_groups if any(p.requires_grad for p in g["params"])]
        known = [*accelerator._models], [*accelerator._optimizers]
        accelerator.gradient_accumulation_steps = accumulation
        self.engine = accelerate.Accelerator._prepare_deepspeed(accelerator, module, trained)[0]
        accelerator.gradient_accumulation_steps = batches
        accelerator._models, accelerator._optimizers = known

    def _call_part(self, layer: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in layer.parameters()):
            self._refuse(f"training through {name} outside the forward pass of the prepared model")
        return layer(*args, **kwargs)

    def _refuse(self, what: str, way_out: str = "Use fsdp.yaml or ddp.yaml.") -> NoReturn:
        raise ShardwiseError(f"DeepSpeed cannot take {what} under {self.name}. {way_out}".replace(", under", " under"))

    def local_parameters(self) -> int:
        if not self.shards_parameters:
            return super().local_parameters()
        whole = sum(parameter.numel() for parameter in self._replicated.values())
        return whole + sum(p.ds_numel if p.ds_persist else p.ds_tensor.ds_numel for p in self.trained.values())

    # What proxies ask

    def whole(self, name: str) -> Tensor:
        if self.shards_parameters:
            return super().whole(name)
        return self._values.setdefault(name, self.trained[name])

    def _whole_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype.is_floating_point else dtype

    def _write_value(self, shard: Shard, whole: Tensor) -> None:
        """Keep the float32 master's further digits wherever a 16-bit value is unchanged."""
        master = shard.view(shard.tensor)
        part = part_of(whole, shard, master).to(master.device)
        master.copy_(torch.where(master.to(part.dtype) == part, master, part))

    def _set_trainable(self, name: str, trainable: bool) -> None:
        self._refuse(f"a change of requires_grad after accelerator.prepare, as of {name},")

    def whole_gradient(self, name: str) -> Tensor | None:
        if self._has_gradients and name in self._optimized:
            raise ShardwiseError(
                "The script uses a parameter's .grad, as torch.nn.utils.clip_grad_norm_ and an optimizer that was not "
                "prepared do, but ZeRO keeps gradients elsewhere. Clip with accelerator.clip_grad_norm_, which returns "
                "the norm too, or use fsdp.yaml or ddp.yaml."
            )
        if self.trained[name].requires_grad and name not in self._optimized:
            self._refuse(f"the use of the gradient of {name}, which is not in the prepared optimizer,")
        return None

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None or self._has_gradients:
            self._refuse(f"an assignment to the .grad of {name}")

    # The step

    def backward(self, loss: Tensor, synchronise: bool, **kwargs: Any) -> None:
        if self.engine is None:
            self._refuse("a backward pass without a prepared optimizer", "Prepare the optimizer with its model.")
        if unknown := sorted(kwargs.keys() - {"retain_graph"}):
            self._refuse(f"accelerator.backward({unknown[0]}=...)")
        if self._is_reduced:
            self._refuse("a second backward pass before optimizer.step(), outside accelerator.accumulate,")
        with self._backward_pass(), self._averager.backward_pass(synchronise, self.current_loss_scale):
            self._check_graph(leaves_of(loss))
            self.engine.set_gradient_accumulation_boundary(synchronise)
            self.engine.backward(loss, scale_wrt_gas=False, **kwargs)
        self._has_gradients, self._is_reduced = True, synchronise

    def _check_graph(self, leaves: set[Tensor] | None) -> None:
        """DeepSpeed counts a missing gradient as zero, so weight decay and momentum would act where torch skips."""
        if leaves is None:
            return
        if read := [name for tensor, name in self._gathered.items() if tensor in leaves]:
            self._refuse(f"a loss that uses {read[0]} outside its module's forward pass, as a penalty does,")
        if unused := sorted(name for name in self._optimized if self.trained[name] not in leaves):
            self._refuse(
                f"a loss that gives {unused[0]} no gradient", "Freeze it before prepare, or use fsdp.yaml or ddp.yaml."
            )

    def clip_in_step(self, optimizer: Optimizer | None, max_norm: float) -> None:
        self.engine.optimizer.clip_grad = max_norm

    def clip_by_norm(self, parameters: list[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        given = {self.names.get(parameter) for parameter in parameters if parameter.requires_grad}
        if norm_type != 2 or given != self._optimized:
            self._refuse("clipping of anything but all that the optimizer trains, by the 2-norm,")
        self.clip_in_step(None, max_norm)
        zero = self.engine.optimizer
        with self.updating():
            if self.shards_parameters:
                norms = [torch.as_tensor(norm, device=self.accelerator.device) for norm in zero._get_norm_groups()]
                return torch.stack(norms).norm() / zero.loss_scale
            return zero.scaled_global_norm() / zero.loss_scale

    def clip_by_value(self, parameters: list[Tensor], limit: float) -> None:
        self._refuse("accelerator.clip_grad_value_")

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        if not self._has_gradients:  # as torch's optimizers pass over parameters without one
            return
        with self.updating():
            self.engine.step()
        optimizer._opt_called = True  # type: ignore[attr-defined]  # or its scheduler warns
        self._has_gradients = self._is_reduced = False
        self._close_step()

    def step_was_skipped(self) -> bool:
        return bool(self.engine.optimizer.overflow)

    def shards_state(self, optimizer: Optimizer) -> bool:
        return True

    def complete_gradients(self) -> None:
        if self._has_gradients and not self._is_reduced:
            self._refuse(
                "clipping or a step before the accumulation is complete", "Clip under `if accelerator.sync_gradients`."
            )

    def _close_step(self) -> None:
        self.clip_in_step(None, 0.0)
        if self.engine.optimizer.overflow and not self.engine.fp16_enabled():
            # DeepSpeed would skip the step and train on, where the other backends meet a NaN and stop.
            raise FloatingPointError("the gradient is not finite")

    def zero_grad(self, owner: Optimizer | nn.Module, set_to_none: bool) -> None:
        if isinstance(owner, nn.Module) and not any(self.names[p] in self.trained for p in owner.parameters()):
            Backend.zero_grad(self, owner, set_to_none)
        elif self._has_gradients:  # otherwise the engine has cleared them in its step
            self._refuse("zero_grad() before optimizer.step()")

    # The state

    def shards(self) -> Iterator[Shard]:
        for name, given in self.parameters.items():
            parameter = self.trained.get(name, given)
            if self.shards_parameters and name in self.trained:
                yield self._partition(name, parameter, name in self._optimized)
            elif not hasattr(parameter, "_hp_mapping"):
                yield Shard(name, parameter, replicated=True)
            elif mapping := parameter._hp_mapping:
                (tensor,) = self.engine.optimizer.optimizer.param_groups[mapping.param_group_index]["params"]
                view = partial(_narrow, mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel)
                yield Shard(name, tensor, view, start=mapping.lp_fragment_address.start)

    def _partition(self, name: str, parameter: Any, trained: bool) -> Shard:
        """Return a parameter's stage 3 shard, without the padding up to a multiple of the ranks."""
        size = parameter.ds_tensor.ds_numel
        start = min(parameter.ds_numel, self.placement.rank * size)
        tensor, offset = parameter.ds_tensor, 0
        if trained:
            zero = self.engine.optimizer
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            tensor = zero.fp32_partitioned_groups_flat[group]
        return Shard(name, tensor, partial(_narrow, offset, min(size, parameter.ds_numel - start)), start=start)

    def refresh_weights(self) -> None:
        if self.engine is None:
            return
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
