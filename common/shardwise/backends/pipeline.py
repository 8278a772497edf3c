"""DeepSpeed's pipeline engine, with the remaining ranks as data-parallel replicas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.backends.loader import WholeBatch
from shardwise.backends.zero import ZeRO
from shardwise.distributed.batching import Placement
from shardwise.distributed.collectives import from_each_rank
from shardwise.errors import ShardwiseError
from shardwise.launch.settings import STAGES, AgreedSettings
from shardwise.models.layers import LayerPlan, LayerStack, balance

_PLACEHOLDER_SIZE = 64
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_AXES = 8


class Pipeline(ZeRO):
    """Trains as a pipeline, always with ZeRO-1: without it, the engine clips by the first stage's norm alone."""

    is_pipeline = True

    def __init__(self, on_cpu: bool, config: dict[str, Any], settings: AgreedSettings) -> None:
        super().__init__(on_cpu, config)
        self.name, self._settings = "pipeline", settings
        self._plans: Sequence[LayerPlan] = ()

    def build(self, plans: Sequence[LayerPlan], seed: int, calls_per_step: int) -> LayerStack:
        if calls_per_step > 1:
            raise ShardwiseError(
                "A pipeline passes each sample through the model once, so it cannot train on multi-step rollouts. "
                "Fine-tune on another backend, such as accelerate_configs/fsdp.yaml, with --init_from this run."
            )
        ranks = self.placement.ranks
        possible = [count for count in range(1, min(ranks, len(plans)) + 1) if ranks % count == 0]
        stages = self._settings.value(STAGES) or possible[-1]
        if stages not in possible:
            raise ShardwiseError(
                f"{self._settings.source(STAGES)} asks for {stages} stages, but {ranks} rank(s) and a model of "
                f"{len(plans)} layers allow only {', '.join(map(str, possible))}."
            )
        self.placement = replace(self.placement, stages=stages)
        self._plans = [plans[index] for index in balance([plan.cost for plan in plans], stages)[self.placement.stage]]
        return LayerStack(self._plans, seed)

    def _place(self, module: nn.Module, blocks: list[nn.Module], to_device: bool) -> None:
        if not self._plans or not isinstance(module, LayerStack) or len(self.modules) > 1:
            raise ShardwiseError("Only one model, made by accelerator.build, can run as a pipeline.")

    def _start_engine(self, module: Any, optimizer: Optimizer) -> None:
        from deepspeed.pipe import PipelineModule

        place, groups = self.placement, self.group_names[optimizer]
        for shapes, buffer_shapes, group_names in from_each_rank((self.shapes, self.buffer_shapes, groups)):
            self.shapes, self.buffer_shapes = self.shapes | shapes, self.buffer_shapes | buffer_shapes
            groups = self.group_names[optimizer] = [sorted({*a, *b}) for a, b in zip(groups, group_names, strict=True)]
        self._plugin.deepspeed_config["pipeline"]["stages"] = place.stages
        stage = Stage(module, self._plans[0].input_rows, place.is_last_stage, self.accelerator.autocast)
        # Stages sum their gradient norms group by group, so one that lacked a group would leave the others waiting.
        for index, group in enumerate(optimizer.param_groups):
            if groups[index] and not group["params"]:
                group["params"].append(nn.Parameter(torch.zeros(_PLACEHOLDER_SIZE)))
                stage.register_parameter(f"placeholder{index}", group["params"][0])
        stages = [stage if number == place.stage else nn.Identity() for number in range(place.stages)]
        with redirect_stdout(StringIO()):
            # Without dynamic_shape, a smaller micro-batch is read into a buffer of the first one's shape.
            whole = PipelineModule(stages, num_stages=place.stages, partition_method="uniform", dynamic_shape=True)
        # The engine divides gradients by the accumulation, and some stages' twice. The losses come weighted already.
        self._build_engine(whole, optimizer, accumulation=1)
        self._model = PipelinedModel(stage, place, self.engine.grid.get_pipe_parallel_group())
        self.engine.optimizer.optimizer.register_step_pre_hook(lambda *_: self.accelerator.clock.enter("optimizer"))

    def callable_model(self, module: nn.Module) -> nn.Module:
        if self.engine is None:
            raise ShardwiseError("In a pipeline, prepare the model in the same call as its optimizer.")
        return self._model

    def backward(self, loss: Tensor, synchronise: bool, **kwargs: Any) -> None:
        raise ShardwiseError("A pipeline runs its own backward passes. Call accelerator.train_step instead.")

    def train_batch(self, batch: WholeBatch, loss_of: Callable[[Any, Any], Tensor]) -> Tensor:
        """Take one optimizer step, and return this rank's share of the batch's mean loss."""
        clock, shares = self.accelerator.clock, (micro_batch.share for micro_batch in batch.micro_batches)
        loss_share = torch.zeros((), device=self.accelerator.device)

        def inputs_and_labels() -> Iterator[tuple[Tensor, Any]]:
            for _ in batch.micro_batches:
                clock.enter("data")
                data = next(batch.data)
                clock.enter("forward_backward")
                yield data[0], data

        def weighted_loss(output: Tensor, data: Any) -> Tensor:
            loss = loss_of(lambda _: output, data) * next(shares)
            loss_share.add_(loss.detach())
            return loss * self.placement.replicas  # replicas are averaged, and the shares are meant to be summed

        self.engine.module.loss_fn = weighted_loss
        self.engine.micro_batches = len(batch.micro_batches)
        self.engine.train_batch(inputs_and_labels())
        self.optimizers[0]._opt_called = True  # type: ignore[attr-defined]  # or its scheduler warns
        self._close_step()
        return loss_share


class Stage(nn.Module):
    """One rank's layers, with inputs and outputs packed into one tensor: the engine runs a backward pass for each."""

    def __init__(
        self, layers: LayerStack, input_rows: tuple[int, ...] | None, is_last: bool, autocast: Callable[[], Any]
    ) -> None:
        super().__init__()
        self.layers, self._input_rows, self._is_last, self._autocast = layers, input_rows, is_last, autocast

    def forward(self, packed: Tensor) -> Tensor:
        with self._autocast():
            output = self.layers(*(packed.split(self._input_rows) if self._input_rows else [packed]))
        if self._is_last:
            return output.float()
        return output.contiguous() if isinstance(output, Tensor) else torch.cat(output)


class PipelinedModel(nn.Module):
    """The whole model, for evaluation: a call passes the input down the stages, and gives every stage the output.

    So recipes evaluate and roll out as on any other backend. The engine's own `eval_batch` returns only the last
    micro-batch, or crashes after training.
    """

    def __init__(self, stage: Stage, placement: Placement, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.stage, self._place, self._group = stage, placement, group

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        place = self._place
        if not place.is_first_stage:
            previous = place.rank_of_stage(place.stage - 1)
            x = _transfer(None, x.device, lambda tensor: dist.recv(tensor, previous))
        x = self.stage(x)
        if not place.is_last_stage:
            _transfer(x, x.device, lambda tensor: dist.send(tensor, place.rank_of_stage(place.stage + 1)))
        last = place.rank_of_stage(place.stages - 1)
        return _transfer(x if place.is_last_stage else None, x.device, lambda t: dist.broadcast(t, last, self._group))


def _transfer(tensor: Tensor | None, device: torch.device, move: Callable[[Tensor], object]) -> Tensor:
    """Move a tensor to the ranks that pass None, after a header with its dtype and shape."""
    header = torch.full((1 + _MOST_AXES,), -1, device=device)
    if tensor is not None:
        header[: 1 + tensor.ndim] = torch.tensor([_DTYPES.index(tensor.dtype), *tensor.shape])
    move(header)
    if tensor is None:
        dtype, *shape = (number for number in header.tolist() if number >= 0)
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=device)
    tensor = tensor.contiguous()
    move(tensor)
    return tensor
