"""Captures `train_step`'s forward and backward passes in CUDA graphs, one for each shape of batch.

Clipping, the optimizer and the scheduler stay outside, and work on the graph's gradients as on any others.
"""

import logging
import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from shardwise.accelerator.gpu.rehearsal import Rehearsal
from shardwise.accelerator.randomness import CapturedDraws
from shardwise.utils.seeding import forked_rng

LossOf = Callable[[Any, Any], Tensor]

CHECKED_REPLAYS = 2
"""The second is on another batch, and so shows what was wrongly taken for a constant."""
_MOST_GRAPHS = 8
_MOST_SHAPES_REMEMBERED = 1024
_PLAIN = (bool, int, float, str, type(None))

logger = logging.getLogger(__name__)


class NotCapturable(Exception):
    """Says why a step cannot be captured."""


class Capture:
    """Replays a graph in place of the passes, from the second batch of each shape on."""

    def __init__(self, device: torch.device, tolerance: float, compiles: bool) -> None:
        self.is_on = True
        self.was_called = False
        self.replays = 0
        self._device, self._tolerance, self._compiles = device, tolerance, compiles
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._modules: list[nn.Module] = []
        self._structures: list[Any] = []
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # shared, as a graph's results are used before the next replay

    def give_up(self, reason: str) -> None:
        """Run this step and all later ones without a graph."""
        logger.warning("The step runs without CUDA graphs: %s.", reason)
        self.is_on = False
        self._graphs.clear()

    def run(self, models: list[nn.Module], parameters: list[Tensor], batch: Any, loss_of: LossOf) -> Tensor | None:
        """Give the parameters their gradients and return the loss, or else change nothing and return None."""
        self.was_called = True
        if any(parameter.grad is not None for parameter in parameters):  # a graph would overwrite them
            self.give_up("a parameter has a gradient from before train_step")
            return None
        leaves, structure = tree_flatten(batch)
        if not all(map(self._can_be_input, leaves)):
            self.give_up("the batch holds more than numbers and constant GPU tensors, in lists, tuples and dicts")
            return None
        self._modules = self._modules or [module for model in models for module in model.modules()]
        variables = _variables_of(loss_of)
        if structure not in self._structures:  # they cannot be hashed
            self._structures.append(structure)
        key = (
            self._structures.index(structure),
            tuple((leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves),
            tuple(value if isinstance(value, _PLAIN) else id(value) for value in variables),
            tuple([module.training for module in self._modules]),
            tuple([parameter.requires_grad and parameter.data_ptr() for parameter in parameters]),
        )
        graph = self._graphs.get(key)
        if graph is None and (key not in self._seen or len(self._graphs) == _MOST_GRAPHS):
            self._seen.add(key)  # this step fills the caches of constants, compiles, and tunes cuDNN
            if len(self._seen) > _MOST_SHAPES_REMEMBERED:
                self.give_up("the batch's shape, or a variable that loss_of reads, keeps changing")
            return None

        def passes(inputs: list[Any]) -> Tensor:
            loss = loss_of(models[0], tree_unflatten(inputs, structure))
            loss.backward()
            return loss.detach()

        try:
            if graph is None:
                graph = self._graphs[key] = _Graph(self._device, parameters, leaves, variables)
                graph.rehearse(passes, self._compiles)
                graph.capture(passes, self._stream, self._pool)
            if graph.replays < CHECKED_REPLAYS:
                graph.check(passes, leaves, self._tolerance)
        except (NotCapturable, torch.OutOfMemoryError) as error:
            self.give_up(str(error).partition("\n")[0].rstrip("."))
            return None
        self.replays, graph.replays = self.replays + 1, graph.replays + 1
        return graph.replay(leaves)

    def _can_be_input(self, leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return leaf.device.type == self._device.type and leaf.layout == torch.strided and not leaf.requires_grad
        return isinstance(leaf, _PLAIN)


class _Graph:
    """The passes for one shape of batch, with the tensors that they read and write."""

    def __init__(self, device: torch.device, parameters: list[Tensor], leaves: list[Any], variables: list[Any]) -> None:
        self.replays = 0
        self._device, self._parameters = device, parameters
        self._variables = variables  # held, so that no other object gets their ids
        self._inputs = _copies(leaves)
        self._rehearsal, self._draws = Rehearsal(device), CapturedDraws(device)
        self._graph = torch.cuda.CUDAGraph()

    def rehearse(self, passes: Callable[[list[Any]], Tensor], compiles: bool) -> None:
        """Find the tensors that the passes change, and refuse what a graph would not repeat."""
        before, inputs = _host_generators(), _copies(self._inputs)
        with self._undone():
            with torch.compiler.set_stance("force_eager") if compiles else nullcontext(), self._rehearsal:
                passes(inputs)
            if _host_generators() != before:
                raise NotCapturable("loss_of draws from Python's or NumPy's generator")
        if self._rehearsal.obstacle:
            raise NotCapturable(self._rehearsal.obstacle)

    def capture(self, passes: Callable[[list[Any]], Tensor], stream: torch.cuda.Stream, pool: Any) -> None:
        """Record the passes' kernels, without running them."""
        with self._undone(), torch.cuda.stream(stream):
            torch.cuda.synchronize()
            try:
                with _refusing_waits():
                    passes(_copies(self._inputs))  # libraries set up their work space for each stream
            finally:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph has memory of its own
        with self._undone(), torch.cuda.stream(stream), self._draws.recording():
            try:
                # A loader's thread may pin memory meanwhile.
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._loss = passes(self._inputs)
                finally:
                    self._graph.capture_end()
            except RuntimeError as error:
                raise NotCapturable(f"capturing failed with {error.__context__ or error}") from error
            self._gradients = [parameter.grad for parameter in self._parameters]

    def check(self, passes: Callable[[list[Any]], Tensor], leaves: list[Any], tolerance: float) -> None:
        """Refuse the graph unless it gives the loss, gradients and state that the passes themselves give."""
        results = []
        for run in (passes, self.replay):
            with self._undone():
                loss, state = run(_copies(leaves)), [tensor for tensor, _ in self._rehearsal.changed]
                gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
                results.append([_joined(tensors) for tensors in ([loss], gradients, state) if tensors])
        for name, plain, replayed in zip(("loss", "gradient", "state"), *results, strict=False):
            if plain.shape != replayed.shape or not (plain - replayed).norm() <= tolerance * plain.norm():
                raise NotCapturable(f"a replay gave another {name} than the step itself")

    def replay(self, leaves: list[Any]) -> Tensor:
        """Run the graph on a batch, and return the loss, which the next replay overwrites."""
        for own, leaf in zip(self._inputs, leaves, strict=True):
            if isinstance(own, Tensor):
                own.copy_(leaf)
        self._draws.advance()
        self._graph.replay()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._loss

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Afterwards, put back the gradients, the generators, and state such as BatchNorm's statistics."""
        changed = self._rehearsal.changed
        for tensor, earlier in changed:
            earlier.copy_(tensor)
        try:
            with forked_rng(), torch.random.fork_rng([self._device]):
                yield
        finally:
            for tensor, earlier in reversed(changed):
                tensor.copy_(earlier)
            for parameter in self._parameters:
                parameter.grad = None


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Catch the waits inside operations too. In a capture, one would leave torch's generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            raise NotCapturable(f"loss_of {error}") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _variables_of(function: Any) -> list[Any]:
    """Return a function's code and the variables that it reads. A graph holds for their present values alone."""
    if not hasattr(function, "__code__"):
        return [function]
    code = function.__code__
    variables = [code, getattr(function, "__self__", None), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            variables.append(cell.cell_contents)
    return variables + [function.__globals__.get(name) for name in code.co_names]


def _copies(leaves: list[Any]) -> list[Any]:
    return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _joined(tensors: list[Tensor]) -> Tensor:
    flat = [tensor.to_dense().flatten() for tensor in tensors]
    return torch.cat([torch.view_as_real(part).flatten() if part.is_complex() else part for part in flat]).float()


def _host_generators() -> Any:
    _, words, *rest = np.random.get_state()
    return random.getstate(), bytes(words), rest
