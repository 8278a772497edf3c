"""Accelerate's `Accelerator`, made to train the same thing on every backend."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, cast

import accelerate
import torch
from accelerate.utils import (
    concatenate,
    convert_outputs_to_fp32,
    gather_object,
    parse_flag_from_env,
    recursively_apply,
    send_to_device,
    set_seed,
)
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from shardwise.accelerator.blocks import compile_blocks, compile_options, recompute_blocks
from shardwise.accelerator.selection import (
    check_gradient_options,
    check_processes,
    check_stages,
    select_backend,
    share_cores,
)
from shardwise.accelerator.sorting import Sorting
from shardwise.accelerator.stepping import PreparedOptimizer, PreparedScheduler
from shardwise.backends.loader import ShardedLoader, loader_batch_size
from shardwise.config import BACKEND_OPTIONS, BackendOptions
from shardwise.distributed import traffic
from shardwise.distributed.batching import BatchPlan, MicroBatch, Placement
from shardwise.distributed.batchnorm import evaluate_as_rank_0, patch_local_batchnorm, synchronise_batchnorm
from shardwise.distributed.compression import make_reducer
from shardwise.distributed.process_group import can_share_memory
from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import Launcher, find_launcher
from shardwise.launch.settings import (
    ACCUMULATION,
    CLIPPING,
    DTYPES,
    MICRO_BATCH,
    MICRO_BATCH_FLAG,
    PRECISION,
    STAGES,
    AgreedSettings,
)
from shardwise.models.layers import LayerPlan, LayerStack
from shardwise.utils.clock import PhaseClock
from shardwise.utils.host import after_heavy_imports, tune_allocator

if TYPE_CHECKING:
    from shardwise.backends.pipeline import Pipeline

_LAUNCHER_SETTINGS = {
    "mixed_precision": PRECISION,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": CLIPPING,
}


def _stated(launcher: Launcher, options: BackendOptions) -> AgreedSettings:
    """Collect the settings that both the script and the launcher can give, and refuse any on which they differ."""
    settings = AgreedSettings()
    settings.add(MICRO_BATCH, options.micro_batch_size, MICRO_BATCH_FLAG)
    settings.add(CLIPPING, options.clip_norm or 0, "--clip_norm")
    settings.add(PRECISION, options.mixed_precision, "the script's mixed_precision")
    for key, setting in _LAUNCHER_SETTINGS.items():
        if stated := launcher.stated(key):
            settings.add(setting, "no" if stated[0] is False else stated[0], stated[1])  # YAML reads a bare no so
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":  # its default says nothing of what was asked for
        settings.add(PRECISION, os.environ["ACCELERATE_MIXED_PRECISION"], "ACCELERATE_MIXED_PRECISION")
    return settings


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` that gives a script its one-process result on any backend and number of ranks.

    A DataLoader's batch is the global batch, and the loss passed to `backward` is the mean over the micro-batch.

    Args:
        seed: Seeds Python, NumPy and torch, and the data order. Without it the order follows rank 0's torch seed.
        pipeline_stages: Give this, as a number or "auto", if the script uses `build` and `train_step`. The deepspeed
            launcher then runs it as a pipeline by default.
        sync_batchnorm: Have BatchNorm normalise over the samples of all ranks.
        kwargs: The fields of `shardwise.config.BackendOptions`, and Accelerate's own arguments.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        pipeline_stages: int | Literal["auto"] | None = None,
        sync_batchnorm: bool = True,
        **kwargs: Any,
    ) -> None:
        tune_allocator()
        self.options = options = BackendOptions(
            **{name: kwargs.pop(name) for name in BACKEND_OPTIONS if name in kwargs}
        )
        self.launcher = find_launcher()
        self._settings = settings = _stated(self.launcher, options)
        settings.add(STAGES, pipeline_stages, "--pipeline_stages")
        cpu, can_pipeline = kwargs.pop("cpu", False), pipeline_stages is not None
        self.backend = select_backend(self.launcher, settings, options, cpu, can_pipeline)
        check_stages(self.backend, settings)
        check_gradient_options(self.backend, options)
        self.backend.reducer = make_reducer(options, seed or 0)
        precision = settings.value(PRECISION) or "no"
        if precision not in ("no", *DTYPES):
            raise ShardwiseError(f"{settings.source(PRECISION)} is {precision}. It can be no, bf16 or fp16.")

        self._batches_per_step = kwargs.get("gradient_accumulation_steps", 1)
        # Compiled here, block by block: Accelerate does it differently on each backend, and allows TF32 when it does.
        self._compile = compile_options(self.launcher, kwargs.pop("dynamo_plugin", None), kwargs.get("dynamo_backend"))
        required = self.backend.start(precision)
        required.update(mixed_precision=precision, dynamo_backend="no")
        handlers = {type(h): h for h in required.get("kwargs_handlers", []) + (kwargs.get("kwargs_handlers") or [])}
        super().__init__(**kwargs | required | {"kwargs_handlers": list(handlers.values())})
        check_processes(self.launcher, self.num_processes)
        self.backend.placement = Placement(self.process_index, self.num_processes)

        traffic.use_shared_memory(self.backend.on_cpu and options.communication is None and can_share_memory())
        share_cores(self.launcher)
        after_heavy_imports()
        if seed is not None:
            set_seed(seed)
        self.seed = seed
        self.clip_norm = options.clip_norm
        self.recomputes = options.activation_checkpointing or parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")
        self.compiles = self._compile is not None
        self.clock = PhaseClock(self.device)
        self.sorting = Sorting(options, self.clock) if options.sorter else None
        # CD-GraB needs each unit's own gradient, so there a unit is normalised alone, on whichever rank.
        self.syncs_batchnorm = sync_batchnorm and options.sorter != "CD-GraB"
        self.loaders: list[ShardedLoader] = []
        self.schedulers: list[LRScheduler] = []
        self.micro_batch: MicroBatch | None = None
        """What a prepared loader last yielded, while one is being read."""
        self.loss_share = torch.zeros(())
        """This rank's part of the latest batch's mean loss: summed over ranks, it is that mean."""
        self._mid_batch = False

    # Set-up

    def build(self, plans: Sequence[LayerPlan], calls_per_step: int = 1) -> LayerStack:
        """Build a layered model: whole or, in a pipeline, this rank's stage alone. Its weights are the same either way.

        `calls_per_step` is how often a loss calls the model, so that a backend that cannot do it says so now.
        """
        return self.backend.build(plans, self.seed or 0, calls_per_step)

    def prepare(self, *objects: Any) -> Any:
        """Prepare a model with its optimizer, loaders (the one for training first) and schedulers."""
        prepared: dict[int, Any] = {id(o): self.prepare_data_loader(o) for o in objects if isinstance(o, DataLoader)}
        models = [o for o in objects if isinstance(o, nn.Module)]
        optimizers = [o for o in objects if isinstance(o, Optimizer)]
        if models or optimizers:
            if len(models) != 1 or len(optimizers) != 1 or self._models:
                raise ShardwiseError("Prepare one model, once, in the same call as its one optimizer.")
            prepared[id(models[0])], prepared[id(optimizers[0])] = self._prepare_training(models[0], optimizers[0])
        prepared |= {id(o): self.prepare_scheduler(o) for o in objects if isinstance(o, LRScheduler)}
        result = tuple(prepared.get(id(o), o) for o in objects)
        return result if len(result) > 1 else result[0]

    def prepare_data_loader(self, data_loader: DataLoader) -> ShardedLoader:
        """Return a loader of this rank's micro-batches. The first one prepared is the training loader."""
        batch_size = loader_batch_size(data_loader) * self._batches_per_step
        place = self.backend.placement
        if self.loaders:
            plan = BatchPlan(batch_size, place.replicas, self._micro_batch_limit)
        else:
            if self._batches_per_step > 1:
                self._settings.add(ACCUMULATION, self._batches_per_step, "Accelerator(gradient_accumulation_steps=...)")
            plan = BatchPlan.agreed(batch_size, place.replicas, self._settings, place.stages)
            self._micro_batch_limit: int = plan.micro_batch_limit
        seed = gather_object([torch.initial_seed()])[0] if self.seed is None else self.seed
        loader = ShardedLoader(
            data_loader,
            plan,
            placement=place,
            seed=seed,
            device=self.device,
            announce=self._enter_micro_batch,
            whole_batches=self.backend.is_pipeline and not self.loaders,
            sorting=None if self.loaders else self.sorting,
        )
        self.loaders.append(loader)
        return loader

    def prepare_scheduler(self, scheduler: LRScheduler) -> PreparedScheduler:
        """Return a scheduler that steps once for each global batch, and that checkpoints save."""
        self.schedulers.append(scheduler)
        self._schedulers.append(PreparedScheduler(scheduler, []))
        return self._schedulers[-1]

    def _prepare_training(self, model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, PreparedOptimizer]:
        if self.sorting and not self.loaders:
            raise ShardwiseError("With a sorter, prepare the training loader before the model, or together with it.")
        self.backend.before_prepare(self, model, optimizer, self.loaders[0].plan if self.loaders else None)
        if self.syncs_batchnorm and self.num_processes > 1 and not self.backend.is_pipeline:
            synchronise_batchnorm(model, lambda: self.micro_batch is None or self.micro_batch.samples > 0, self.clock)
        patch_local_batchnorm(model)
        if self._compile is not None:
            compile_blocks(model, self._compile)
        if self.recomputes:
            recompute_blocks(model)
        if self.mixed_precision in DTYPES and self.backend.needs_autocast:
            model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
        self.backend.after_prepare(*super().prepare(*self.backend.to_prepare()))
        if not (self.syncs_batchnorm or self.backend.keeps_own_gradients or self.backend.is_pipeline):
            evaluate_as_rank_0(model)  # by now, its buffers are on the device
        if self.sorting:
            self.sorting.attach(self.backend.model)
        return self.backend.model, PreparedOptimizer(optimizer, self._step, self._zero_grad)

    # The step

    def _enter_micro_batch(self, micro_batch: MicroBatch | None) -> None:
        self.micro_batch = micro_batch
        self.sync_gradients = micro_batch is None or micro_batch.is_last

    @property
    def samples_in_hand(self) -> int:
        """How many samples of the current micro-batch count: all, or none if it is a dummy batch."""
        return self.micro_batch.samples if self.micro_batch else 0

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Put off sending gradients until the batch's last micro-batch, where the backend can."""
        if self.micro_batch is None:
            self._do_sync()
        with nullcontext() if self.sync_gradients else self.backend.accumulating():
            yield

    def autocast(self) -> torch.autocast:
        """Return the autocast context of the run's precision. In float32 it does nothing."""
        precision = self.mixed_precision
        return torch.autocast(self.device.type, DTYPES.get(precision), enabled=precision in DTYPES)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Add this micro-batch's gradient, weighted by its share of the global batch."""
        if self.micro_batch:
            share = self.micro_batch.share
        else:
            share = 1 / (self.num_processes * self.gradient_accumulation_steps)
        contribution = loss.detach().float() * share
        self.loss_share = self.loss_share + contribution if self._mid_batch else contribution
        self._mid_batch = True
        if self.sorting and self.sorting.takes_gradients:
            if not (self.micro_batch and (unit := self.micro_batch.unit)):
                raise ShardwiseError("With CD-GraB, call backward only while reading the prepared training loader.")
            self.backend.backward(loss * unit.share, is_last=False, **kwargs)
            if unit.closes_unit:
                self.sorting.sorter.collect(unit.step, unit.turn, self.backend.current_loss_scale())
        else:
            # Every backend averages over ranks, and the shares are meant to be summed.
            self.backend.backward(loss * (share * self.num_processes), self.sync_gradients, **kwargs)

    def train_step(self, batch: Any, loss_of: Callable[[Any, Any], Tensor]) -> None:
        """Run forward, backward and the optimizer step on what the training loader yielded, in a pipeline too.

        `loss_of(model, micro_batch)` returns the mean loss. The model's input must be the micro-batch's first tensor.
        """
        if self.backend.is_pipeline:
            self.backend.clip(self.clip_norm or 0.0)
            self.loss_share = cast("Pipeline", self.backend).train_batch(batch, loss_of)
            return
        with self.accumulate():
            self.backward(loss_of(self.backend.model, batch))
        if self.sync_gradients:
            self._step()
            self._zero_grad(set_to_none=True)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor | None:
        """Clip the whole batch's gradient and return its norm. Before the batch is complete, do nothing."""
        if not self.sync_gradients:
            return None
        if self.clip_norm:
            raise ShardwiseError("The gradient would be clipped twice: by clip_norm, and by a call of clip_grad_norm_.")
        return self.backend.clip_and_measure(list(parameters), max_norm, norm_type)

    def _step(self) -> None:
        self.clock.enter("optimizer")
        self._mid_batch = False
        if self.clip_norm:
            self.backend.clip(self.clip_norm)
        self.backend.step()

    def _zero_grad(self, set_to_none: bool) -> None:
        # Accelerate clears on the closing micro-batch, which loses the others if a loop clears before `backward`.
        if not self._mid_batch:
            self.backend.zero_grad(set_to_none)

    # Metrics

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather every rank's results for its current micro-batch, in order and with each sample once.

        A scalar is taken as the micro-batch's mean and repeated for each sample, so that later means are right.
        """
        if self.micro_batch is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        samples = self.micro_batch.samples
        if use_gather_object:
            return gather_object(list(input_data) if samples else [])
        rows = recursively_apply(lambda t: (t if t.ndim else t.expand(samples)).detach().cpu().clone(), input_data)
        return send_to_device(concatenate(gather_object([rows] if samples else [])), self.device)
