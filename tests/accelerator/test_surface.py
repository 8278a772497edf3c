"""Every public name and constructor argument of Accelerate's class is used by an idiom, or is refused."""

import ast
import inspect

import accelerate
import pytest
import torch

import idioms
from launching import ROOT, as_a_rank
from shardwise import Accelerator, ShardwiseError

REFUSED_ARGUMENTS = [
    "deepspeed_plugin",
    "deepspeed_plugins",
    "fsdp_plugin",
    "megatron_lm_plugin",
    "parallelism_config",
    "torch_tp_plugin",
]
REFUSED_CALLS = {"lomo_backward": (torch.ones(()), 0.1)}
# Without the parallelism_config that is refused above, Accelerate's own error says so.
OTHER_PARALLELISM = [
    "context_parallel_rank",
    "data_parallel_rank",
    "data_parallel_shard_rank",
    "pipeline_parallel_rank",
    "tensor_parallel_rank",
]


@pytest.fixture(autouse=True)
def rank():
    with as_a_rank():
        yield


@pytest.fixture(scope="module")
def nodes():
    files = [ROOT / f"tests/idioms/{name}.py" for name in (*idioms.GROUPS, "parts")]
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


def is_name(node, name):
    return isinstance(node, ast.Name) and node.id == name


def test_every_method_and_property_is_used_or_refused(nodes):
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_name(node.value, "accelerator")}
    public = {name for name in dir(accelerate.Accelerator) if not name.startswith("_")}
    assert sorted(public - used) == sorted([*REFUSED_CALLS, *OTHER_PARALLELISM])


def test_every_constructor_argument_is_used_or_refused(nodes):
    calls = [node for node in nodes if isinstance(node, ast.Call) and is_name(node.func, "Accelerator")]
    used = {keyword.arg for call in calls for keyword in call.keywords}
    assert sorted(inspect.signature(accelerate.Accelerator).parameters.keys() - used) == REFUSED_ARGUMENTS


def test_an_overriding_method_takes_all_of_accelerates_parameters():
    def parameters(owner, name):
        listed = inspect.signature(getattr(owner, name)).parameters.values()
        return [p.name for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]

    methods = [name for name, _ in inspect.getmembers(accelerate.Accelerator, inspect.isfunction) if name[0] != "_"]
    for name in methods:
        theirs = parameters(accelerate.Accelerator, name)
        assert parameters(Accelerator, name)[: len(theirs)] == theirs, name


@pytest.mark.parametrize("name", REFUSED_ARGUMENTS)
def test_an_argument_is_refused_by_name(name):
    with pytest.raises(ShardwiseError, match=rf"Accelerator\({name}=...\) is refused"):
        Accelerator(**{name: object()})


def test_fp8_is_refused():
    with pytest.raises(ShardwiseError, match="fp8"):
        Accelerator(mixed_precision="fp8")


@pytest.mark.parametrize("name", REFUSED_CALLS)
def test_a_call_is_refused_by_name(name):
    with pytest.raises(ShardwiseError, match=name):
        getattr(Accelerator(), name)(*REFUSED_CALLS[name])


@pytest.mark.parametrize("name", OTHER_PARALLELISM)
def test_a_rank_in_another_parallelism_is_an_error(name):
    with pytest.raises(RuntimeError, match=r"parallelism is (currently )?not (configured|supported)"):
        getattr(Accelerator(), name)
