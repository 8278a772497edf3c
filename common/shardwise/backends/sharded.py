"""What FSDP and ZeRO share: they train tensors of their own, and show the script proxies of its parameters."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.backends.base import Shard
from shardwise.backends.ddp import DDP
from shardwise.distributed import rendezvous, traffic
from shardwise.distributed.averaging import refuse_plain_backward
from shardwise.distributed.proxies import ParameterProxy
from shardwise.errors import ShardwiseError

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD")

# All ranks number the proxies alike. A request is twice that number for a value, and one more for its gradient.
_proxies: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = count(1)


class Sharded(DDP):
    """Puts the backend's tensors into the modules for a forward pass, a backward pass or a step, and proxies between.

    What the script reads through a proxy is gathered and kept until the next of those, which first writes it back.
    Parameters that are not sharded are replicated, as under DDP.
    """

    keeps_own_gradients = False
    can_be_compiled = False
    """Whether a script may wrap the model in torch.compile itself."""

    def forget(self) -> None:
        super().forget()
        self.trained: dict[str, Any] = {}
        """The backend's own tensors, by the names of the parameters that they replace."""
        self._places: list[tuple[nn.Module, str, str]] = []  # module, attribute and name of each use
        self._displaced: list[tuple[nn.Module, str, Tensor]] = []
        self._requests: dict[str, int] = {}
        self._values: dict[str, Tensor] = {}
        self._gradients_read: dict[str, Tensor] = {}
        self._gathered: Any = WeakIdKeyDictionary()  # to the names, for as long as a graph holds them
        self._shards: dict[str, Shard] = {}
        self._calls = 0  # a hash of the modules that have been called
        self.is_updating = self._in_backward = False

    def _check_shardable(self, module: nn.Module) -> None:
        if any(getattr(layer, "sparse", None) is True for layer in module.modules()):
            raise ShardwiseError(f"{self.name} cannot reduce sparse gradients. Set sparse=False, or use ddp.yaml.")
        if not self.can_be_compiled and any(hasattr(layer, "_orig_mod") for layer in module.modules()):
            self._refuse_compiling()
        prefix = next(prefix for prefix, known in self.modules.items() if known is module)
        for name, parameter in module.named_parameters():
            if parameter.is_complex():
                raise ShardwiseError(
                    f"Parameter {name} is complex, which FSDP and ZeRO reject or train without its imaginary part. "
                    "Store it as reals with an axis of 2, and call torch.view_as_complex in forward."
                )
            if self.names[parameter] != prefix + name:
                raise ShardwiseError(
                    f"Parameter {name} belongs to something that is already prepared, and {self.name} can shard it "
                    "only once. Prepare one module that holds all the parts, before its optimizer, or use ddp.yaml."
                )
            if type(parameter) is not nn.Parameter or parameter._backward_hooks:
                what = "has a gradient hook" if parameter._backward_hooks else f"is a {type(parameter).__name__}"
                raise ShardwiseError(f"Parameter {name} {what}, which {self.name} cannot shard. Use ddp.yaml.")

    @torch.compiler.disable
    def _refuse_compiling(self) -> None:
        raise ShardwiseError(
            f"Under {self.name}, a script cannot call torch.compile on the model. "
            "Give the launcher --dynamo_backend inductor, which compiles each block."
        )

    def _find_places(self, module: nn.Module) -> list[tuple[nn.Module, str, str]]:
        layers = module.modules()
        return [(m, key, self.names[p]) for m in layers for key, p in m._parameters.items() if p is not None]

    def _make_proxies(self, places: list[tuple[nn.Module, str, str]]) -> None:
        """Call this once the backend's own tensors stand in `places`."""
        for module, key, name in places:
            if (own := getattr(module, key)) is self.parameters[name]:
                continue
            self._places.append((module, key, name))
            if name not in self.trained:
                self.trained[name], self.names[own], number = own, name, next(_numbers)
                self._replicated.pop(name, None)
                self._requests[name], _proxies[number] = 2 * number, self.parameters[name]
                ParameterProxy.convert(self.parameters[name], self, name, own.dtype, self.accelerator.device)
        self._replicate([])
        self._shards = {shard.name: shard for shard in self.shards()}
        self._show_proxies()
        if self.shards_parameters:
            rendezvous.serve_with(_serve)

    def _intercept(self, module: nn.Module, name: str, call: Callable[..., Any] | None = None) -> None:
        """Run every call of a module, with its hooks, on the backend's tensors. An outermost one goes to `call`."""
        plain, place = module._call_impl, zlib.crc32(name.encode())

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and not (self.is_updating or self.can_be_compiled):
                self._refuse_compiling()
            if self._in_backward or (self.is_updating and torch.compiler.is_compiling()):
                return plain(*args, **kwargs)
            is_outermost, leave = not self.is_updating, self._enter_call(module, place)
            try:
                return (call if call and is_outermost else plain)(*args, **kwargs)
            finally:
                leave()

        module._call_impl = intercepted  # type: ignore[method-assign]

    @torch.compiler.disable
    def _enter_call(self, module: nn.Module, place: int) -> Callable[[], None]:
        """Make ready for a module's call, and return what must follow it."""
        self._calls = hash((self._calls, place))
        if self.is_updating:
            if self.shards_parameters and self.on_cpu:  # a GPU's queue lets the rank go on to the next meeting
                rendezvous.meet(self._calls)
            return partial(self._after_inner_call, module)
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():  # the gathered weights' buffers are kept, and later written to
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            stack.enter_context(self.updating())
            return partial(_close, stack.pop_all())

    def _after_inner_call(self, module: nn.Module) -> None:
        pass

    @contextmanager
    def updating(self) -> Iterator[None]:
        if self.is_updating or not self.trained:
            yield
            return
        for module, key, name in self._places:
            if (held := module._parameters.get(key)) is not self.parameters[name] and not self._is_own(name, held):
                raise ShardwiseError(
                    f"The script has replaced or removed {name}, as pruning does, after {self.name} took it over. "
                    "Do that before accelerator.prepare, or use ddp.yaml."
                )
        was_read = bool(self._values)
        if self.shards_parameters:
            was_read = rendezvous.meet(self._calls, was_read)
        self._calls, self.is_updating = 0, True
        try:
            with rendezvous.together():
                for module, key, own in self._displaced:
                    _put(module, key, own)
                self._write_back(was_read)
                yield
        finally:
            self.is_updating = False
            self._show_proxies()

    def _is_own(self, name: str, tensor: Tensor | None) -> bool:
        """Return whether a tensor is the backend's, which its hooks leave in a module after torch.autograd.grad."""
        return tensor is self.trained[name]

    def _show_proxies(self) -> None:
        displaced: list[tuple[nn.Module, str, Tensor]] = []
        for module, key, name in self._places:
            if (own := module._parameters[key]) is not (proxy := self.parameters[name]):
                _put(module, key, proxy)
                if own is not None and self._is_needed_in_module(own):
                    displaced.append((module, key, own))
        self._displaced = displaced

    def _is_needed_in_module(self, own: Tensor) -> bool:
        return True

    @torch.no_grad()
    def _write_back(self, was_read: bool) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            wanted = {name: self.parameters[name].requires_grad for name in self.trained}
        for name, own in self.trained.items():
            if own.requires_grad != wanted[name]:
                self._set_trainable(name, wanted[name])
        for name, whole in self._values.items():
            if shard := self._shards.get(name):
                self._write_value(shard, whole)
        for name, whole in self._gradients_read.items():
            self._write_gradient(name, whole)
        self._values, self._gradients_read = {}, {}
        if was_read and self.shards_parameters:
            self.refresh_weights()

    def _set_trainable(self, name: str, trainable: bool) -> None:
        self.trained[name].requires_grad_(trainable)

    def _write_value(self, shard: Shard, whole: Tensor) -> None:
        own = shard.view(shard.tensor)
        own.copy_(part_of(whole, shard, own))

    def _write_gradient(self, name: str, whole: Tensor) -> None:
        raise NotImplementedError

    # What proxies ask

    def whole(self, name: str) -> Tensor:
        if name not in self._values:
            self._values[name] = value = rendezvous.ask(self._requests[name])
            self._gathered[value] = name
        return self._values[name].requires_grad_(self.parameters[name].requires_grad)

    def whole_gradient(self, name: str) -> Tensor | None:
        raise NotImplementedError

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        raise NotImplementedError

    def gather(self, name: str, of_gradient: bool = False) -> Tensor:
        """Join the ranks' parts of a parameter. All ranks call this."""
        shard, master = self._shards.get(name), self._shards[name].tensor if name in self._shards else None
        with torch.inference_mode(False), torch.no_grad():
            dtype = self.trained[name].dtype if master is None else master.dtype
            whole = torch.zeros(self.shapes[name], dtype=self._whole_dtype(dtype), device=self.accelerator.device)
            if shard and not (shard.replicated and self.placement.rank):
                own = shard.view(self.trained[name].grad if of_gradient else shard.tensor)
                part_of(whole, shard, own).copy_(own)
            traffic.all_reduce(whole)
        return whole

    def _whole_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def whole_state_dict(self, module: nn.Module) -> dict[str, Any]:
        state = module.state_dict(keep_vars=True)
        wholes: dict[str, Tensor] = {}
        with self.updating():
            for key, value in state.items():
                if isinstance(value, ParameterProxy):  # one at a time, so that a GPU need not hold them all
                    name = self.names[value]
                    state[key] = wholes[name] = wholes[name] if name in wholes else self.gather(name).cpu()
                elif isinstance(value, Tensor):
                    state[key] = value.detach().cpu()
        return state

    # The step

    @contextmanager
    def _backward_pass(self) -> Iterator[None]:
        with self.updating():
            self._in_backward = True
            try:
                yield
            finally:
                self._in_backward = False

    def _refuse_outside_backward(self, _: Tensor) -> None:
        if not self._in_backward:
            refuse_plain_backward()

    def _give_own_tensors(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [self.trained.get(self.names[p], p) for p in group["params"]]


@torch.compiler.disable
def _close(stack: ExitStack) -> None:
    stack.close()


def _serve(request: int) -> Tensor:
    proxy = _proxies[request // 2]
    return proxy._owner.gather(proxy._name, of_gradient=bool(request % 2))


def _put(module: nn.Module, key: str, parameter: Any) -> None:
    if type(module).__setattr__ is nn.Module.__setattr__:
        module._parameters[key] = parameter
    else:  # as torch's RNNs keep a list of their weights
        setattr(module, key, parameter)


def part_of(whole: Tensor, shard: Shard, like: Tensor) -> Tensor:
    """Return a shard's elements of a whole tensor, shaped as `like`."""
    return whole.detach().reshape(-1)[shard.start : shard.start + like.numel()].view(like.shape)


def is_elementwise(optimizer: Optimizer) -> bool:
    """Return whether an optimizer updates flat pieces of a matrix as it updates the whole, by trying an unknown one."""
    if type(optimizer) in (getattr(torch.optim, name) for name in _ELEMENTWISE):
        return True
    values = torch.randn(3, 8, 6, generator=torch.Generator().manual_seed(0), device="cpu") * torch.arange(1, 7)
    try:
        with torch.random.fork_rng(devices=[]):
            return all(
                _trial_update(optimizer, group, values, True).allclose(
                    _trial_update(optimizer, group, values, False), 1e-4, 1e-7
                )
                for group in optimizer.param_groups
                if group["params"]
            )
    except Exception:  # it needs a closure, a shape, or state that its constructor made
        return False


def _trial_update(optimizer: Optimizer, group: dict[str, Any], values: Tensor, in_pieces: bool) -> Tensor:
    def cut(matrix: Tensor) -> list[Tensor]:
        matrix = matrix.to(group["params"][0].device, copy=True)
        return list(matrix.flatten().split([11, 37])) if in_pieces else [matrix]

    trial = object.__new__(type(optimizer))
    parameters = [nn.Parameter(piece) for piece in cut(values[0])]
    shared = {
        id(optimizer.state): type(optimizer.state)(dict),
        id(optimizer.param_groups): [group | {"params": parameters, "lr": 0.1}],
    }
    vars(trial).update(copy.deepcopy({key: value for key, value in vars(optimizer).items() if key != "step"}, shared))
    for gradient in values[1:]:
        for parameter, piece in zip(parameters, cut(gradient), strict=True):
            parameter.grad = piece
        trial.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters])
