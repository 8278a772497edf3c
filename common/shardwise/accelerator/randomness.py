"""Makes dropout and other random draws independent of the backend, the ranks and the micro-batch.

While a prepared loader's batch is in hand, torch's random operations take their values from `kernels.noise`, by the
batch's key, the number of the draw, and the coordinates that each element has in the global batch. They are replaced
in torch's dispatcher, which catches every caller and costs other operations nothing.

The whole state is the seed of torch's generator: its high half names the micro-batch, and its low half counts draws.
So whatever restores the generator, as recomputation does, repeats the draws. Under any other seed torch is unchanged.
"""

import dis
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from types import CodeType
from typing import Any

import torch
from torch import DispatchKey, Tensor, nn

from shardwise.accelerator.tracking import BatchTracker
from shardwise.distributed.batching import MicroBatch
from shardwise.distributed.collectives import from_each_rank
from shardwise.kernels.noise import keep_mask, random_bits
from shardwise.models.layers import LayerStack
from shardwise.utils.seeding import derive_seed, seed_host

_HALF = 2**32
_MOST_CAPTURED_DRAWS = 4096
_streams: "weakref.WeakValueDictionary[int, _Stream]" = weakref.WeakValueDictionary()
_compiler_settings = ExitStack()


class RandomStreams:
    """Gives each batch of the prepared loaders its own stream of random numbers, the same on every backend."""

    def __init__(self, tracker: BatchTracker, seed: int, device: torch.device) -> None:
        _replace_operations()
        self.seed, self.device = seed, device
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.weight_shapes: set[torch.Size] = set()
        self.is_time_major = False
        self.layer_names: list[str] = []
        self._tracker = tracker
        self._known_seed = torch.initial_seed()
        self._by_batch: dict[int, _Stream] = {}
        self._recent: deque[_Stream] = deque(maxlen=1024)  # a recomputation may come after its batch is gone
        tracker.on_yield, tracker.on_leave = self._start, self._leave

    def follow_script_seed(self) -> int:
        """Adopt rank 0's torch seed if the script has set a new one, and return the seed. All ranks must call this."""
        seed = torch.initial_seed()
        is_new = seed != self._known_seed and seed // _HALF not in _streams
        self._known_seed = seed
        self.seed = from_each_rank(seed if is_new else self.seed)[0]
        return self.seed

    def attach(self, model: nn.Module) -> None:
        """Make a model draw from the stream of the batch that it is given. The tracker's hook must come first."""
        self.follow_script_seed()
        self.models.add(model)
        self.weight_shapes |= {
            parameter.shape for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)
        }
        self.is_time_major |= any(getattr(module, "batch_first", None) is False for module in model.modules())
        if isinstance(model, LayerStack):  # a pipeline's stages each count from zero, and must not draw alike
            self.layer_names += [name for name, _ in model.named_children()]
        model.register_forward_pre_hook(self._before_forward)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": str(self.seed)}  # it may not fit in int64

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed = int(state.get("seed", self.seed))

    def _before_forward(self, model: nn.Module, inputs: Any) -> None:
        # Evaluation leaves the generator alone, as a script may have seeded it to sample from the model.
        if model.training and not torch.compiler.is_compiling() and (batch := self._tracker.in_forward):
            self._resume(batch)

    def _start(self, batch: MicroBatch) -> None:
        if id(batch) not in self._by_batch:
            weakref.finalize(batch, self._by_batch.pop, id(batch))
        self._by_batch[id(batch)] = stream = _Stream(self, batch)
        self._enter(stream, 0)

    def _resume(self, batch: MicroBatch) -> None:
        seed, stream = torch.initial_seed(), self._by_batch.get(id(batch))
        if stream is None:
            self._start(batch)
        elif seed // _HALF != stream.name:
            # Coming from the same state again is a replay, as when a whole model is recomputed.
            self._enter(stream, stream.entries.setdefault(seed, stream.draws))

    def _enter(self, stream: "_Stream", draw: int) -> None:
        _streams[stream.name] = stream
        self._recent.append(stream)
        seed_host(derive_seed(stream.key, draw))
        stream.move_to(draw + 1)
        # Otherwise Inductor compiles a generator of its own into the kernels.
        if (config := sys.modules.get("torch._inductor.config")) and not config.fallback_random:
            inductor: Any = config
            inductor.fallback_random = True
            _compiler_settings.callback(setattr, inductor, "fallback_random", False)

    def _leave(self) -> None:
        stream = _current_stream()
        is_own = stream is not None and stream.owner() is self
        if batch := self._tracker.current:
            if is_own:
                self._resume(batch)
            return
        if stream and is_own:
            self._known_seed = derive_seed(stream.key, "after") % _HALF
            seed_host(self._known_seed)
            _generator(self.device).manual_seed(self._known_seed)
        _compiler_settings.close()


class _Stream:
    """The draws for one micro-batch."""

    def __init__(self, owner: RandomStreams, batch: MicroBatch) -> None:
        self.owner, self.device = weakref.ref(owner), owner.device
        self.offset, self.rows = batch.offset, len(batch.indices)
        self.key = derive_seed("batch", owner.seed, *batch.key, *owner.layer_names)
        self.name = derive_seed(self.key, self.offset, self.rows) % _HALF | _HALF // 2  # above every derived seed
        self.draws = 0
        self.entries: dict[int, int] = {}
        self.captured: CapturedDraws | None = None
        self.weight_shapes, self.models, self.is_time_major = owner.weight_shapes, owner.models, owner.is_time_major

    def move_to(self, draw: int) -> None:
        # A CPU's generator uses the low half alone, so ranks agree in operations that are not replaced. A GPU's uses
        # both, so that the masks of fused attention do not repeat on every rank.
        seed = self.name * _HALF + (self.key + draw) % _HALF
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu" and not self.captured:  # a GPU's generator is locked during a capture
            _generator(self.device).manual_seed(seed)
        self.draws = max(self.draws, draw)

    def position(self, generator: torch.Generator = torch.default_generator) -> int:
        """Return the number of the next draw."""
        return (generator.initial_seed() - self.key) % _HALF

    def next_draw(self, tensor: Tensor, source: Tensor | None, is_mask: bool) -> tuple[int | Tensor, list[range]]:
        """Return the key of the next draw, and the coordinates of the tensor's elements in the global batch."""
        draw = self.position() if self.captured else self.position(_generator(tensor.device))
        self.move_to(draw + 1)
        axes = [range(size) for size in tensor.shape]
        if (axis := self._batch_axis(tensor, source, is_mask)) is not None:
            inner = tensor.shape[axis] // self.rows
            axes[axis : axis + 1] = [range(self.offset, self.offset + self.rows), *([range(inner)] * (inner > 1))]
        return self.captured.key_of(draw) if self.captured else derive_seed(self.key, draw), axes

    def _batch_axis(self, tensor: Tensor, source: Tensor | None, is_mask: bool) -> int | None:
        """Return the axis that holds the samples, alone or flattened with what follows, judging by the sizes."""
        shape, rows = tensor.shape, self.rows
        if not shape or self._is_weight(tensor if source is None else source):
            return None
        if shape == (1,) and rows == 1 and source is None and _caller_asks_for_one():
            return None
        # Many sizes are multiples of the batch, so that alone is too little to go on for a tensor made from nothing.
        signs = is_mask + (source is not None) + (shape not in self.weight_shapes)
        may_be_flat = signs > 1 and shape[0] % rows == 0
        if may_be_flat and is_mask and len(shape) == 3 and shape[1] == shape[2] and shape[0] > rows > 1:
            return 0  # attention weights, of batch * heads
        if self.is_time_major and len(shape) == 3 and shape[1] == rows:
            return 1
        if shape[0] == rows:
            return 0
        if signs > 1 and rows in shape[:-1]:
            return shape.index(rows)
        return 0 if may_be_flat else None

    def _is_weight(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
            return True
        if tensor.shape not in self.weight_shapes or type(tensor) is not Tensor or not torch._C._has_storage(tensor):
            return False
        weights = [weight for model in self.models for weight in model.parameters() if type(weight) is nn.Parameter]
        known = [*weights, *(weight.grad for weight in weights if type(weight.grad) is Tensor)]
        return any(other.layout == torch.strided and other.data_ptr() == tensor.data_ptr() for other in known)


class CapturedDraws:
    """The keys of a CUDA graph's draws, kept on the device, so that each replay draws its own batch's values."""

    def __init__(self, device: torch.device) -> None:
        self._keys = torch.zeros(_MOST_CAPTURED_DRAWS, dtype=torch.int64, device=device)
        self._used: list[Tensor] = []
        self._first = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Have the draws inside read their keys from the device."""
        if not (stream := _current_stream()):
            yield
            return
        self._first, draws, stream.captured = stream.position(), stream.draws, self
        try:
            yield
        finally:
            stream.captured, stream.draws = None, draws

    def key_of(self, draw: int) -> Tensor:
        """Return the tensor that will hold a draw's key."""
        self._used += self._keys[len(self._used) : draw - self._first + 1].unbind()
        return self._used[draw - self._first]

    def advance(self) -> None:
        """Set the keys for a replay on the batch in hand, and count its draws as made."""
        if self._used and (stream := _current_stream()):
            first = stream.position()
            for draw, key in enumerate(self._used, first):
                key.fill_(derive_seed(stream.key, draw))
            stream.move_to(first + len(self._used))


def _current_stream() -> _Stream | None:
    return _streams.get(torch.initial_seed() // _HALF)


def _caller_asks_for_one() -> bool:
    """Tell `torch.rand(1)` from `torch.rand(len(x))` on a rank with one sample. Ranks must agree on the first."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "torch._ops"):
        frame = frame.f_back
    return _has_literal_one(frame.f_code, frame.f_lasti)


@cache
def _has_literal_one(code: CodeType, offset: int) -> bool:
    spans = [
        (step, (at.lineno, at.col_offset or 0), (at.end_lineno, at.end_col_offset or 0))
        for step in dis.get_instructions(code)
        if (at := step.positions) and at.lineno and at.end_lineno
    ]
    _, start, end = [span for span in spans if span[0].offset <= offset][-1]
    call = [step for step, first, last in spans if start <= first and last <= end]
    has_one = any(step.opname.startswith("LOAD") and step.argval in (1, (1,)) for step in call)
    return has_one and all(step.opname != "BUILD_TUPLE" for step in call)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


def _stream_for(tensor: Tensor) -> _Stream | None:
    """Return the stream to draw a tensor from, or None to leave it to torch."""
    if not (tensor.is_cpu or tensor.is_cuda):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # by `train_step`, or else by the script itself
        stream = current if (current := _current_stream()) and current.captured else None
    else:
        stream = _streams.get(_generator(tensor.device).initial_seed() // _HALF)
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return stream if is_plain and not tensor.is_complex() else None


# The replaced operations. All of torch's dropouts, and its usual ways to draw noise, end in those of `_FILLS`.


class _Local(threading.local):
    source: Tensor | None = None
    """The tensor that the mask or noise under way is for."""


_local = _Local()


def _mask(stream: _Stream, tensor: Tensor, keep: float, source: Tensor | None) -> Tensor:
    return keep_mask(*stream.next_draw(tensor, source, is_mask=True), keep, tensor.device).view(tensor.shape)


def _bits(stream: _Stream, tensor: Tensor, bits: int, is_mask: bool = False) -> Tensor:
    return random_bits(*stream.next_draw(tensor, _local.source, is_mask), bits, tensor.device).view(tensor.shape)


def _unit(stream: _Stream, tensor: Tensor, is_mask: bool = False) -> Tensor:
    """Return uniform values strictly between 0 and 1."""
    dtype, bits = (torch.float64, 52) if tensor.dtype == torch.float64 else (torch.float32, 23)
    return _bits(stream, tensor, bits, is_mask).to(dtype).add_(0.5).mul_(2.0**-bits)


def _bernoulli(stream: _Stream, tensor: Tensor, p: float | Tensor = 0.5) -> Tensor | None:
    if not isinstance(p, Tensor):
        return _mask(stream, tensor, p, _local.source) if 0 <= p <= 1 else None
    torch._assert_async(((p >= 0) & (p <= 1)).all(), "A Bernoulli draw needs probabilities between 0 and 1.")
    return _unit(stream, tensor, is_mask=True) < p.to(tensor.device)


def _uniform(stream: _Stream, tensor: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor | None:
    if not (low < high and tensor.is_floating_point()):
        return None
    values = _unit(stream, tensor).mul_(high - low).add_(low).to(tensor.dtype)
    return values.masked_fill_(values == high, low)  # by rounding


def _normal(stream: _Stream, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor | None:
    if not (std >= 0 and tensor.is_floating_point()):
        return None
    return _unit(stream, tensor).mul_(2).sub_(1).erfinv_().mul_(std * math.sqrt(2)).add_(mean)


def _exponential(stream: _Stream, tensor: Tensor, rate: float = 1.0) -> Tensor | None:
    return _unit(stream, tensor).log_().div_(-rate) if rate > 0 and tensor.is_floating_point() else None


def _integers(stream: _Stream, tensor: Tensor, low: int, high: int | None) -> Tensor | None:
    if high is None or not 0 < high - low <= 2**48:  # a wider range, as for a seed, would not be uniform
        return None
    return _bits(stream, tensor, 63).remainder_(high - low).add_(low)


# Each returns the values, or None for arguments that it leaves to torch, which includes those that torch refuses.
_FILLS: dict[str, Callable[..., Tensor | None]] = {
    "bernoulli_.float": _bernoulli,
    "bernoulli_.Tensor": _bernoulli,
    "exponential_": _exponential,
    "normal_": _normal,
    "random_.from": _integers,
    "random_.to": lambda stream, tensor, high: _integers(stream, tensor, 0, high),
    "uniform_": _uniform,
}
_PLAIN_DROPOUT = torch.ops.aten.dropout.default
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_LIKES = ("rand_like", "randn_like", "randint_like", "randint_like.low_dtype")
_NORMALS = ("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
_BACKENDS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect).add(DispatchKey.PythonDispatcher)


def _fill(fill: Callable[..., Tensor | None], op: Any, keys: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    stream = _stream_for(tensor) if kwargs.get("generator") is None and tensor.numel() else None
    if stream and (values := fill(stream, tensor, *args)) is not None:
        return tensor.copy_(values)
    return op.redispatch(keys & _BACKENDS, tensor, *args, **kwargs)


def _native_dropout(op: Any, keys: Any, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The dropout of GPUs and of compiled graphs."""
    if train is False or not (0 < p < 1 and x.numel() and (stream := _stream_for(x))):
        return op.redispatch(keys & _BACKENDS, x, p, train)
    mask = torch.empty_like(x, dtype=torch.bool).copy_(_mask(stream, x, 1 - p, x))
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p)), mask  # x * mask * scale, in one kernel


def _normal_around(op: Any, keys: Any, mean: Any, std: Any = 1.0, **kwargs: Any) -> Tensor:
    """`torch.normal` of tensors, which does not go through `normal_`."""
    values = op.redispatch(keys & _BACKENDS, mean, std, **kwargs)
    if kwargs.get("generator") is None and _stream_for(values):
        values.normal_().mul_(std).add_(mean)
    return values


def _like(op: Any, keys: Any, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _for_source(partial(op.redispatch, keys & _BACKENDS), source, *args, **kwargs)


def _dropout(op: Any, keys: Any, x: Tensor, p: float, train: bool) -> Tensor:
    if torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):  # a compiler is tracing
        if decomposition := op.py_kernels.get(DispatchKey.Autograd):
            return decomposition(x, p, train)
    elif op is _PLAIN_DROPOUT and 0 <= p < 1 and not torch._C._len_torch_dispatch_stack():
        # What torch would do, without a second call from C++ into Python.
        if not (train and p):
            return x
        if x.is_cpu and x.is_floating_point() and x.numel() and (stream := _stream_for(x)):
            return x * torch.empty_like(x).copy_(_mask(stream, x, 1 - p, x)).div_(1 - p)
    return _for_source(partial(op._op_dk, DispatchKey.CompositeImplicitAutograd), x, p, train)


def _for_source(operation: Callable[..., Tensor], source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run torch's own operation, and let the draw within it know which tensor it is for."""
    outer, _local.source = _local.source, source
    try:
        return operation(source, *args, **kwargs)
    finally:
        _local.source = outer


@cache
def _replace_operations() -> torch.library.Library:
    """Register the replacements, under dispatch keys for which torch has no kernels of these operations."""
    library = torch.library.Library("aten", "IMPL")

    def replace(name: str, kernel: Callable[..., Any], key: str = "BackendSelect") -> None:
        op = reduce(getattr, f"{name}.default".split(".")[:2], torch.ops.aten)
        library.impl(name, partial(kernel, op), key, with_keyset=True)

    # Compiled code may call them. This is `torch.compiler.disable` without its import and its cost for each call.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in (_fill, _native_dropout, _normal_around, _like, _dropout):
        frames.set_code_exec_strategy(function.__code__, skip)

    for name, fill in _FILLS.items():
        replace(name, partial(_fill, fill))
    replace("native_dropout", _native_dropout)
    for name in _NORMALS:
        replace(name, _normal_around)
    for name in _LIKES:
        replace(name, _like)
    for name in _DROPOUTS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            replace(name, _dropout, key)
            replace(f"{name}_", _dropout, key)
    return library
