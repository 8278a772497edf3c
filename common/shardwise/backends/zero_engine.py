"""Builds DeepSpeed's engine, and finds each parameter in its partitions."""

import copy
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import accelerate
import torch
from accelerate import DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.backends.base import Shard
from shardwise.backends.sharded import Sharded, part_of
from shardwise.errors import ShardwiseError
from shardwise.launch.deepspeed_config import LOSS_SCALING
from shardwise.launch.settings import DTYPES


class ZeroEngine(Sharded):
    """The engine under ZeRO and under a pipeline. It is built when the optimizer is prepared."""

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
        self._optimized: set[str] = set()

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
        # Told of stage 3, Transformers' from_pretrained partitions a model itself, whatever that flag says.
        self._plugin.set_deepspeed_weakref = lambda: None
        if AcceleratorState._shared_state.get("deepspeed_plugins"):  # a second Accelerator may not be given one
            AcceleratorState().deepspeed_plugins = self._plugin
            return {}
        return {"deepspeed_plugin": self._plugin}

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._plugin.deepspeed_config.items() if key != "steps_per_print"}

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
        accelerator.gradient_accumulation_steps, accelerator.state.deepspeed_plugins = accumulation, self._plugin
        self.engine = accelerate.Accelerator._prepare_deepspeed(accelerator, module, trained)[0]
        accelerator.gradient_accumulation_steps = batches
        accelerator._models, accelerator._optimizers = known
        if (given := accelerator.scaler_handler) and (scaler := self.engine.optimizer.loss_scaler).dynamic:
            if not given.enabled or given.growth_factor * given.backoff_factor != 1:
                self._refuse("give GradScalerKwargs enabled=False, or a backoff_factor other than 1 / growth_factor")
            scaler.cur_scale, scaler.scale_factor = given.init_scale, given.growth_factor
            scaler.scale_window = given.growth_interval

    def _refuse(self, what: str, way_out: str = "", others: str = "fsdp.yaml or ddp.yaml") -> NoReturn:
        advice = f"{way_out}, or use" if way_out else "Use"
        raise ShardwiseError(f"Under {self.name}, a script cannot {what}. {advice} {others}.")

    def local_parameters(self) -> int:
        if not self.shards_parameters:
            return super().local_parameters()
        whole = sum(parameter.numel() for parameter in self._replicated.values())
        return whole + sum(p.ds_numel if p.ds_persist else p.ds_tensor.ds_numel for p in self.trained.values())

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

    def current_loss_scale(self) -> float:
        return float(self.engine.optimizer.loss_scale)

    def step_was_skipped(self) -> bool:
        return bool(self.engine.optimizer.overflow)

    def shards_state(self, optimizer: Optimizer) -> bool:
        return True

    def _close_step(self) -> None:
        """End a step that the engine has taken itself, as a pipeline's does."""
        if self.engine.optimizer.overflow and not self.engine.fp16_enabled():
            # DeepSpeed would skip the step and train on, where the other backends meet a NaN and stop.
            raise FloatingPointError("the gradient is not finite")

    # The state

    def shards(self) -> Iterator[Shard]:
        for name, given in self.parameters.items():
            parameter = self.trained.get(name, given)
            if self.shards_parameters and name in self.trained:
                yield self._partition(name, parameter, name in self._optimized)
            elif not hasattr(parameter, "_hp_mapping"):
                yield Shard(name, parameter, replicated=True)
            elif mapping := parameter._hp_mapping:
                tensor = self.engine.optimizer.single_partition_of_fp32_groups[mapping.param_group_index]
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
