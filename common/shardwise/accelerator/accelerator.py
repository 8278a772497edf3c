"""Accelerate's `Accelerator`, made to train the same thing on every backend."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import accelerate
import torch
from accelerate.utils import AutocastKwargs, convert_outputs_to_fp32, parse_flag_from_env, send_to_device, set_seed
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from shardwise.accelerator import saving
from shardwise.accelerator.arguments import refuse_unsupported, stated_settings, take_accumulation
from shardwise.accelerator.blocks import compile_blocks, compile_options, find_blocks, recompute_blocks
from shardwise.accelerator.copying import left_out_of_copies, offer_as_module
from shardwise.accelerator.gathering import count_targets, gather_batch, gather_with_grad
from shardwise.accelerator.gpu.capture import Capture
from shardwise.accelerator.gpu.tf32 import set_tf32, tf32_is_on
from shardwise.accelerator.loading.loaders import make_seedable, prepare_loader
from shardwise.accelerator.loading.passes import PreparedLoader
from shardwise.accelerator.loading.sorting import Sorting
from shardwise.accelerator.randomness import RandomStreams
from shardwise.accelerator.selection import (
    check_gradient_options,
    check_processes,
    check_stages,
    select_backend,
    share_cores,
)
from shardwise.accelerator.stepping import PreparedOptimizer, PreparedScheduler, Stepper
from shardwise.accelerator.tracking import BatchTracker
from shardwise.accelerator.weighting import Reduction
from shardwise.backends.base import parameters_of
from shardwise.config import BACKEND_OPTIONS, BackendOptions
from shardwise.distributed import collectives, traffic
from shardwise.distributed.batching import BatchPlan, MicroBatch, Placement
from shardwise.distributed.batchnorm import (
    evaluate_as_rank_0,
    patch_local_batchnorm,
    refuse_unprepared_batchnorm,
    synchronise_batchnorm,
)
from shardwise.distributed.compression import make_reducer
from shardwise.distributed.process_group import can_share_memory
from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import find_launcher
from shardwise.launch.settings import DTYPES, PRECISION, STAGES
from shardwise.models.layers import LayerPlan, LayerStack
from shardwise.utils.clock import PhaseClock
from shardwise.utils.host import after_heavy_imports, tune_allocator
from shardwise.utils.loss_counts import record_counts

if TYPE_CHECKING:
    from shardwise.backends.pipeline import Pipeline

logger = logging.getLogger(__name__)


class Accelerator(accelerate.Accelerator):
    """Gives a script, on any backend and any number of ranks, the result that it has on one process.

    A DataLoader's batch is the global batch, and each rank gets its part of it.

    Args:
        seed: Seeds Python, NumPy and torch, and the data order. Without it the order follows rank 0's torch seed.
        pipeline_stages: Give this, as a number or "auto", if the script uses `build` and `train_step`. The deepspeed
            launcher then runs it as a pipeline by default.
        sync_batchnorm: Have BatchNorm normalise over the samples of all ranks.
        kwargs: The fields of `shardwise.config.BackendOptions`, and Accelerate's own arguments.
    """

    _latest: ClassVar[Callable[[], Any]]

    def __init__(
        self,
        *,
        seed: int | None = None,
        pipeline_stages: int | Literal["auto"] | None = None,
        sync_batchnorm: bool = True,
        **kwargs: Any,
    ) -> None:
        tune_allocator()
        refuse_unsupported(kwargs)
        options = BackendOptions(**{name: kwargs.pop(name) for name in BACKEND_OPTIONS if name in kwargs})
        self.options, self.launcher = options, find_launcher()
        self._settings = settings = stated_settings(self.launcher, options)
        settings.add(STAGES, pipeline_stages, "--pipeline_stages")
        cpu, can_pipeline = kwargs.pop("cpu", False), pipeline_stages is not None
        self.backend = backend = select_backend(self.launcher, settings, options, cpu, can_pipeline)
        check_stages(backend, settings)
        check_gradient_options(backend, options)
        backend.reducer = make_reducer(options, seed or 0)
        precision = settings.value(PRECISION) or "no"
        if precision not in ("no", *DTYPES):
            raise ShardwiseError(f"{settings.source(PRECISION)} is {precision}. It can be no, bf16 or fp16.")

        # Compiled here, block by block: Accelerate does it differently on each backend, and allows TF32 when it does.
        dynamo = kwargs.pop("dynamo_plugin", None), kwargs.get("dynamo_backend")
        self._compile = compile_options(self.launcher, options.compile, *dynamo)
        accumulation = take_accumulation(kwargs, options, backend.is_pipeline)
        required = backend.start(precision) | {"mixed_precision": precision, "dynamo_backend": "no"}
        super().__init__(**kwargs | required, gradient_accumulation_plugin=accumulation)
        check_processes(self.launcher, self.num_processes)
        backend.accelerator, backend.placement = self, Placement(self.process_index, self.num_processes)
        Accelerator._latest = weakref.ref(self)
        if precision == "fp16" and backend.on_cpu and not backend.scales_loss_itself:
            # Accelerate ignores fp16 on a CPU and trains in float32.
            handler = self.scaler_handler
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu", **handler.to_kwargs() if handler else {})

        traffic.use_shared_memory(backend.on_cpu and options.communication is None and can_share_memory())
        share_cores(self.launcher)
        after_heavy_imports()
        if seed is not None:
            set_seed(seed)
        self.seed, self.clip_norm = seed, options.clip_norm
        self.recomputes = options.activation_checkpointing or parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")
        self.compiles = self._compile is not None
        self.clock = PhaseClock(self.device)
        self.sorting = Sorting(options, self.clock) if options.sorter else None
        # CD-GraB needs each unit's own gradient, so there a unit is normalised alone, on whichever rank.
        self.syncs_batchnorm = sync_batchnorm and options.sorter != "CD-GraB"
        self.tracker = BatchTracker()
        self.streams = RandomStreams(self.tracker, collectives.from_each_rank(torch.initial_seed())[0], self.device)
        self.stepper = Stepper(backend, self.tracker, self.gradient_state, self.clock, self.sorting, options.clip_norm)
        self._waiting_optimizers: list[Optimizer] = []
        if self.num_processes > 1:
            refuse_unprepared_batchnorm(_has_part_of_a_batch)
            record_counts()
        self._capture: Capture | None = None
        if self.device.type == "cuda":
            set_tf32(options.tf32)
            if options.cuda_graphs and (obstacle := self._obstacle_to_capture()):
                logger.info("The step runs without CUDA graphs, which cannot capture %s.", obstacle)
            elif options.cuda_graphs:
                # Sums by atomic additions come out in any order, and low precisions then round them apart.
                tolerance = 2e-2 if precision == "bf16" else 2e-3 if self.uses_tf32 else 1e-4
                self._capture = Capture(self.device, tolerance, self.compiles)

    def _obstacle_to_capture(self) -> str | None:
        obstacles = {
            f"the {self.backend.name} backend": self.backend.name != "single",
            "fp16's loss scaling": self.scaler is not None,
            "gradient accumulation": self.gradient_accumulation_steps > 1,
            "CD-GraB": self.options.sorter == "CD-GraB",
            "the graphs of this dynamo_mode": (self._compile or {}).get("mode") in ("reduce-overhead", "max-autotune"),
        }
        return next((name for name, is_there in obstacles.items() if is_there), None)

    @property
    def captures(self) -> bool:
        """Whether `train_step` replays CUDA graphs. It turns false if the step proves not to be capturable."""
        return self._capture is not None and self._capture.is_on

    @property
    def uses_tf32(self) -> bool:
        """Whether float32 products or convolutions are computed in TF32."""
        return self.device.type == "cuda" and tf32_is_on()

    # What has been prepared

    @property
    def is_latest(self) -> bool:
        """Whether no other Accelerator has been made since."""
        return Accelerator._latest() is self

    @property
    def models(self) -> list[nn.Module]:
        """The prepared models, as the script calls them."""
        return list(map(self.backend.callable_model, self._models))

    @property
    def trained_models(self) -> list[nn.Module]:
        """Those of which a prepared optimizer holds a parameter."""
        self.finish_preparing()
        names = self.backend.names
        held = {name for groups in self.backend.group_names.values() for group in groups for name in group}
        trained = [model for model in self._models if any(names.get(p) in held for p in model.parameters())]
        return list(map(self.backend.callable_model, trained))

    @property
    def optimizers(self) -> list[Optimizer]:
        return [prepared.optimizer for prepared in self._optimizers]

    @property
    def schedulers(self) -> list[LRScheduler]:
        return [prepared.scheduler for prepared in self._schedulers]

    @property
    def loaders(self) -> list[PreparedLoader]:
        return self._dataloaders

    # Preparing

    def build(self, plans: Sequence[LayerPlan], calls_per_step: int = 1) -> LayerStack:
        """Build a layered model: whole or, in a pipeline, this rank's stage alone. Its weights are the same either way.

        `calls_per_step` is how often a loss calls the model, so that a backend that cannot do it says so now.
        """
        return self.backend.build(plans, self.seed or 0, calls_per_step)

    def prepare(self, *objects: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Prepare models, optimizers, schedulers and loaders. The first loader is the one that a `Run` trains on."""
        placements, prepared = device_placement or [None] * len(objects), list(objects)
        if len(placements) != len(objects):
            raise ShardwiseError(f"device_placement has {len(placements)} entries, for {len(objects)} objects.")
        ways: dict[type, Callable[..., Any]] = {
            DataLoader: self.prepare_data_loader,
            nn.Module: self._add_model,
            Optimizer: self.prepare_optimizer,
            LRScheduler: lambda scheduler, _: self.prepare_scheduler(scheduler),
        }
        for kind, way in ways.items():
            for place, given in enumerate(objects):
                if isinstance(given, kind):
                    prepared[place] = way(given, placements[place])
        result = [self.backend.callable_model(o) if isinstance(o, nn.Module) else o for o in prepared]
        return tuple(result) if len(result) > 1 else result[0]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Prepare a model in place, and return it."""
        return self.prepare(model, device_placement=[device_placement])

    def _add_model(self, model: nn.Module, device_placement: bool | None) -> nn.Module:
        if any(model is known for known in self._models):
            return model
        backend, is_shared = self.backend, self.num_processes > 1 and not self.backend.is_pipeline
        if self.sorting and (not self.loaders or (self._models and self.sorting.takes_gradients)):
            raise ShardwiseError(
                "A sorter takes one model. Prepare the training loader before it, or together with it."
            )
        if is_shared and any(map(nn.parameter.is_lazy, model.parameters())):
            raise ShardwiseError("The model has lazy parameters. Call it once before accelerator.prepare.")
        known_buffers = set(backend.buffer_shapes)
        with left_out_of_copies(model):
            if self.syncs_batchnorm and is_shared:
                synchronise_batchnorm(model, self._forward_counts, self.clock)
            patch_local_batchnorm(model)
            if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
                model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
                self.streams.attach(model)
            if self._compile is not None:
                compile_blocks(model, self._compile)
            if self.recomputes:
                recompute_blocks(model)
            if self.mixed_precision in DTYPES and not backend.is_pipeline:  # there, the stage applies it
                model._original_forward = model.forward  # type: ignore[assignment]
                model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
            model.zero_grad = partial(self.stepper.zero_grad, model)  # type: ignore[method-assign]
            to_device = self.device_placement if device_placement is None else device_placement
            backend.add_model(model, find_blocks(model), to_device)
            if is_shared and not self.syncs_batchnorm:
                evaluate_as_rank_0(model)
                self.stepper.local_buffers |= backend.buffer_shapes.keys() - known_buffers
            if self.sorting:
                self.sorting.attach(model)
            if is_shared:
                offer_as_module(model)
        self._models.append(model)
        self._add_optimizers(only_known=True)
        return model

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self.tracker.saw_inputs((args, kwargs))

    def _forward_counts(self) -> bool:
        return (batch := self.tracker.in_forward) is None or batch.samples > 0

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> PreparedOptimizer:
        """Return an optimizer that steps when an accumulation is complete."""
        if known := [prepared for prepared in self._optimizers if optimizer in (prepared, prepared.optimizer)]:
            return known[0]
        optimizer.load_state_dict(optimizer.state_dict()) if optimizer.state else None  # onto its parameters' device
        self._waiting_optimizers.append(optimizer)
        self._add_optimizers(only_known=True)
        self._optimizers.append(PreparedOptimizer(optimizer, self.stepper, self.scaler, self.finish_preparing))
        return self._optimizers[-1]

    def finish_preparing(self) -> None:
        """Take on the optimizers that hold tensors of no prepared model. Until they are used, theirs may yet come."""
        self._add_optimizers(only_known=False)

    def _add_optimizers(self, only_known: bool) -> None:
        for optimizer in list(self._waiting_optimizers):
            if not only_known or all(parameter in self.backend.names for parameter in parameters_of(optimizer)):
                self._waiting_optimizers.remove(optimizer)
                with left_out_of_copies(*self._models):
                    self.backend.add_optimizer(optimizer)

    def prepare_scheduler(self, scheduler: LRScheduler) -> PreparedScheduler:
        """Return a scheduler that steps once for each optimizer step, whatever the number of ranks."""
        if known := [prepared for prepared in self._schedulers if scheduler in (prepared, prepared.scheduler)]:
            return known[0]
        prepared = PreparedScheduler(scheduler, self._optimizers, self.stepper, self.step_scheduler_with_optimizer)
        self._schedulers.append(prepared)
        return prepared

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> PreparedLoader:
        """Return a loader of this rank's part of each of the loader's batches."""
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        if slice_fn_for_dispatch:
            raise ShardwiseError("Leave slice_fn_for_dispatch out: no batch is dispatched from one rank.")
        if self.use_seedable_sampler:
            make_seedable(data_loader, self.dataloader_config.data_seed)
        is_first, to_device = not self.loaders, self.device_placement if device_placement is None else device_placement
        loader = prepare_loader(
            data_loader,
            number=len(self.loaders),
            plan_for=self._plan_for,
            placement=self.backend.placement,
            seed=self.streams.follow_script_seed() if self.seed is None else self.seed,
            seed_was_given=self.seed is not None,
            device=self.device if to_device else None,
            tracker=self.tracker,
            gradient_state=self.gradient_state,
            whole_batches=self.backend.is_pipeline and is_first,
            sorting=self.sorting if is_first else None,
        )
        loader.use_stateful_dataloader = self.use_stateful_dataloader
        self.loaders.append(loader)
        return loader

    def _plan_for(self, batch_size: int | None) -> BatchPlan:
        place, batches = self.backend.placement, self.gradient_accumulation_steps
        if not self.loaders:
            self._first_plan: BatchPlan = BatchPlan.agreed(
                batch_size or 0, place.replicas, deepcopy(self._settings), place.stages, batches
            )
            if self._capture and self._first_plan.accumulation > 1:
                logger.info("The step runs without CUDA graphs, which cannot capture micro-batches.")
                self._capture = None
            return self._first_plan
        if self._first_plan.limit_was_given or self.backend.is_pipeline:
            return replace(self._first_plan, batch_size=batch_size or 0, limit_was_given=True)
        return BatchPlan(batch_size or 0, place.replicas, max(1, -(-(batch_size or 0) // place.replicas)))

    def skip_first_batches(self, dataloader: DataLoader, num_batches: int = 0) -> DataLoader:
        """Return a loader that starts after that many of the script's batches."""
        if isinstance(dataloader, PreparedLoader):
            return dataloader.skipping(num_batches)
        return accelerate.skip_first_batches(dataloader, num_batches)

    def free_memory(self, *objects: Any) -> Any:
        """Let go of all that has been prepared."""
        self.backend.forget()
        return super().free_memory(*objects)

    # The step

    @property
    def micro_batch(self) -> MicroBatch | None:
        """What a prepared loader yielded last, while it is being read."""
        return self.tracker.current

    @property
    def samples_in_hand(self) -> int:
        """How many samples of the current micro-batch count: all, or none if it is a dummy batch."""
        return self.micro_batch.samples if self.micro_batch else 0

    @property
    def loss_share(self) -> Tensor:
        """This rank's part of the latest step's loss: summed over the ranks, it is that loss."""
        return self.stepper.loss_share

    @property
    def sync_gradients(self) -> bool:
        """Whether this backward pass completes an optimizer step's gradient."""
        return self.stepper.ends_step

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Count a batch towards `gradient_accumulation_steps`."""
        if (batch := self.tracker.training) is None or batch.is_first:
            self._do_sync()
        yield

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Put off the reduction of gradients until a backward pass outside."""
        before, self.stepper.defers_reduction = self.stepper.defers_reduction, True
        try:
            yield
        finally:
            self.stepper.defers_reduction = before

    @contextmanager
    def trigger_sync_in_backward(self, model: nn.Module) -> Iterator[None]:
        """Reduce the gradients of backward passes inside, even under `no_sync`."""
        before, self.stepper.defers_reduction = self.stepper.defers_reduction, False
        try:
            yield
        finally:
            self.stepper.defers_reduction = before

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> AbstractContextManager[None]:
        """Do nothing: a prepared loader gives every rank the same number of batches."""
        return nullcontext()

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> torch.autocast:
        """Return the context of the mixed precision."""
        precision, handler = self.mixed_precision, autocast_handler or self.autocast_handler
        arguments = handler.to_kwargs() if handler else {}
        arguments["enabled"] = precision in DTYPES and arguments.get("enabled", True)
        return torch.autocast(self.device.type, DTYPES.get(precision), **arguments)

    def backward(
        self, loss: Tensor, *, count: Tensor | float | None = None, reduction: Reduction = None, **kwargs: Any
    ) -> None:
        """Add the gradient of this rank's part of the batch's loss.

        Args:
            loss: A mean over the rank's samples. Terms that are means over targets, as `cross_entropy` with ignored
                labels or class weights is, or that are a sum divided by a count, are recognised.
            count: What the loss is a mean over on this rank, if it is none of those.
            reduction: "sum" for a loss that is a sum over the samples.
        """
        self.finish_preparing()
        if self._capture and self._capture.is_on and not self._capture.was_called:
            self._capture.give_up("the script calls backward itself, and only train_step is captured")
        self.stepper.backward(loss, count, reduction, **kwargs)

    def train_step(self, batch: Any, loss_of: Callable[[Any, Any], Tensor]) -> None:
        """Run the forward pass, the backward pass and the optimizer step on a training batch, in a pipeline too.

        `loss_of(model, micro_batch)` returns the mean loss. The model's input must be the micro-batch's first tensor.
        """
        optimizer = self._optimizers[0]
        if self.backend.is_pipeline:
            self.backend.clip_in_step(optimizer.optimizer, self.clip_norm or 0.0)
            self.stepper.loss_share = cast("Pipeline", self.backend).train_batch(batch, loss_of)
            self.stepper.stepped(optimizer.optimizer)
            return
        with self.accumulate():
            if (loss := self._replay(batch, loss_of)) is None:
                self.backward(loss_of(self._models[0], batch))
            else:
                self.stepper.replayed(loss)
            optimizer.step()
            optimizer.zero_grad()

    def _replay(self, batch: Any, loss_of: Callable[[Any, Any], Tensor]) -> Tensor | None:
        """Run both passes as a CUDA graph and return the loss, or return None if they are still to be run."""
        part = self.micro_batch
        is_whole = self.gradient_accumulation_steps == 1 and (part is None or (part.is_first and part.is_last))
        if not (self._capture and self._capture.is_on and is_whole):
            return None
        self.finish_preparing()
        return self._capture.run(self._models, list(self.backend.parameters.values()), batch, loss_of)

    def clip_grad_norm_(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Any:
        """Clip the whole batch's gradient and return its norm. Before its last micro-batch, return None."""
        if self.clip_norm:
            raise ShardwiseError("The gradient would be clipped twice: by clip_norm, and by a call of clip_grad_norm_.")
        if not self._start_clipping():
            return None
        return self.backend.clip_by_norm(_listed(parameters), max_norm, float(norm_type))

    def clip_grad_value_(self, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        """Clip each element of the whole batch's gradient."""
        if self._start_clipping():
            self.backend.clip_by_value(_listed(parameters), clip_value)

    def _start_clipping(self) -> bool:
        if self.stepper.ends_batch:
            self.backend.complete_gradients()
            self.unscale_gradients()
        return self.stepper.ends_batch

    def lomo_backward(self, loss: Tensor, learning_rate: float) -> None:
        """Refuse: LOMO steps inside the backward pass."""
        raise ShardwiseError("lomo_backward would step before the ranks' gradients are summed. Use another optimizer.")

    # Results

    def metric_weight(self) -> Tensor | int:
        """Return what a mean over the current micro-batch weighs: its samples or, where they are known, its targets."""
        batch = self.micro_batch
        if batch is None or not batch.weight or batch.counts_targets:
            return batch.weight if batch else 1
        kinds = {type(module).__name__ for model in self._models for module in (model, *model.children())}
        shifted = any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in kinds)
        targets = count_targets(self.tracker.latest_data, shifted)
        return batch.weight if targets is None else targets

    def gather(self, tensor: Any) -> Any:
        """Return the whole batch's results from each rank's, with each sample once. See `gather_for_metrics`."""
        return self._gather(tensor, for_metrics=False, as_objects=False) if self._is_divided() else tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Return the whole batch's results from each rank's, in order and with each sample once.

        Integer scalars are added up. Of floating-point scalars, `.mean()` is the batch's mean and `.sum()` their sum.
        """
        if not self._is_divided():
            return super().gather_for_metrics(input_data, use_gather_object)
        return self._gather(input_data, for_metrics=True, as_objects=use_gather_object)

    def _is_divided(self) -> bool:
        batch = self.micro_batch
        return self.num_processes > 1 or (batch is not None and not (batch.is_first and batch.is_last))

    def _gather(self, value: Any, for_metrics: bool, as_objects: bool) -> Any:
        batch = self._batch_of_results()
        size = self.loaders[batch.key[0]].plan.batch_size if batch else 0
        return send_to_device(
            gather_batch(value, batch, self.metric_weight(), size, for_metrics, as_objects), self.device
        )

    def _batch_of_results(self) -> MicroBatch | None:
        if self.micro_batch is None and self.tracker.gave_dummies:
            raise ShardwiseError(
                "A batch had fewer samples than there are ranks, so a rank repeated one, which totals gathered after "
                "the loop would count. Call accelerator.gather_for_metrics inside the loop."
            )
        return self.micro_batch

    def gather_with_grad(self, rows: Tensor) -> Tensor:
        """Return the whole batch's rows with their gradients, for a loss that couples samples."""
        batch = self.tracker.in_forward
        if not self._is_divided() or batch is None:
            return rows
        if not (batch.is_first and batch.is_last) or len(rows) != len(batch.indices):
            raise ShardwiseError("gather_with_grad needs a row for each sample, and no micro-batch size.")
        self.stepper.weights.is_gathered = True
        return gather_with_grad(rows, batch)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Sum or average over the ranks. Inside a loop, a mean is weighted by each rank's part of the batch."""
        if self.num_processes == 1 or reduction not in ("sum", "mean"):
            collectives.before_collective()
            return super().reduce(tensor, reduction, scale)
        batch = self._batch_of_results()
        weight = float(self.metric_weight() if reduction == "mean" else batch is None or batch.samples > 0)

        def total(values: Tensor) -> Tensor:
            parts = [part for part in collectives.from_each_rank((values.detach().cpu(), weight)) if part[1]]
            if reduction == "sum":
                result = torch.stack([part for part, _ in parts]).sum(0, dtype=values.dtype)
            elif batch is None and self.tracker.was_uneven and not all(part.equal(parts[0][0]) for part, _ in parts):
                raise ShardwiseError(
                    "The ranks had unequal parts of a batch, so a mean over the ranks after the loop is not that of "
                    "one process. Call accelerator.reduce inside the loop, or sum up totals and counts."
                )
            else:
                result = sum(part * share for part, share in parts) / torch.tensor(sum(share for _, share in parts))
            return (result if scale == 1 else result * scale).to(values.device)

        return accelerate.utils.recursively_apply(total, tensor, error_on_other_type=True)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return a model's whole state dict. All ranks call this."""
        if self.backend.is_pipeline:
            raise ShardwiseError("A pipeline's stages are not gathered. Use a Run, or accelerator.save_state.")
        return self.backend.whole_state_dict(self.unwrap_model(model) if unwrap else model)

    save_state, load_state, save_model = saving.save_state, saving.load_state, saving.save_model

    # Accelerate's own collectives, at which a rank first serves another that reads a sharded model

    def wait_for_everyone(self) -> None:
        collectives.barrier()

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        """Pad to the ranks' largest size. Inside a loop the samples' axis is left alone, as `gather` takes any."""
        if dim == 0 and self.micro_batch:
            return tensor
        collectives.before_collective()
        return super().pad_across_processes(tensor, dim, pad_index, pad_first)

    def check_trigger(self) -> bool:
        collectives.before_collective()
        return super().check_trigger()

    def main_process_first(self) -> AbstractContextManager[None]:
        return _in_turn(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return _in_turn(self.is_local_main_process)

    def end_training(self) -> None:
        collectives.before_collective()
        super().end_training()


def _has_part_of_a_batch() -> bool:
    accelerator = Accelerator._latest()
    return bool(accelerator and accelerator.syncs_batchnorm and accelerator.micro_batch)


@contextmanager
def _in_turn(goes_first: bool) -> Iterator[None]:
    if not goes_first:
        collectives.barrier()
    yield
    if goes_first:
        collectives.barrier()


def _listed(parameters: Iterable[Tensor] | Tensor) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
