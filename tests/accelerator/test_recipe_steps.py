"""Each recipe's step never waits for the device, and its blocks compile whole."""

import os
import sys
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from launching import GRAPHCAST, LSTM, MNIST, PLAIN, RESNET, TFNO, as_a_rank, losses, run_here, several
from shardwise import Accelerator, Run, ShardwiseError
from shardwise.accelerator.gpu.rehearsal import reads_on_host

RECIPES = {
    "tfno": TFNO,
    "lstm": [*LSTM, "--model.dropout", 0.3],
    "mnist": [*MNIST, "--model.conv_dropout", 0.25],
    "resnet": RESNET,
    "graphcast": GRAPHCAST,
}
STEPS = 3


def caller():
    """The innermost function of the library or a recipe."""
    frame = sys._getframe()
    while not frame.f_globals["__name__"].startswith(("shardwise", *RECIPES)):
        frame = frame.f_back
    return frame.f_code.co_name


def watching_steps(watch):
    """Have `watch()` surround the recipe's loop, from the second batch until the last but one."""
    batches = Run.batches

    def watched(run, loader):
        remaining = batches(run, loader)
        yield next(remaining)
        batch = next(remaining)
        with watch():
            yield batch
            batch = next(remaining)
        yield batch
        yield from remaining

    return patch.object(Run, "batches", watched)


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_reads_nothing_on_the_host_not_even_its_loss(name, tmp_path):
    reads = Counter()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            reads.update([caller()] if reads_on_host(operation, args) else [])
            return operation(*args, **kwargs or {})

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.update([caller()] if function.__name__ in ("tolist", "cpu", "numpy", "__array__") else [])
            with Operations():
                return function(*args, **kwargs or {})

    # Clipping asks a CPU's tensors, and no others, whether it can be skipped.
    with watching_steps(Copies), patch("shardwise.run.timing._SLOW_STEP_SECONDS", 1e9):
        run_here([PLAIN, *RECIPES[name], "--clip_norm", 1, "--trial_steps", STEPS, "--output", tmp_path / "run"])
    assert reads == {"clip_by_norm": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_step_never_synchronises_a_gpu(name, tmp_path):
    class Strict(nullcontext):
        def __enter__(self):
            torch.cuda.set_sync_debug_mode("error")

        def __exit__(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    with as_a_rank(), patch.dict(os.environ, ACCELERATE_USE_CPU="false"), watching_steps(Strict):
        several.run(*RECIPES[name], "--cuda_graphs", "false", "--trial_steps", STEPS, "--output", tmp_path / "run")


@pytest.mark.parametrize("name", RECIPES)
def test_blocks_compile_without_a_graph_break(name, tmp_path):
    command = [PLAIN, *RECIPES[name], "--trial_steps", 2]
    run_here([*command, "--output", tmp_path / "plain"])
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    dynamo = {"ACCELERATE_DYNAMO_BACKEND": "eager", "ACCELERATE_DYNAMO_USE_FULLGRAPH": "true"}
    run_here([*command, "--compile", "true", "--output", tmp_path / "compiled"], **dynamo)
    assert graphs["unique_graphs"] > before or name == "lstm"  # its one block is one call of cuDNN
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)


def test_compile_alone_asks_for_inductor():
    with as_a_rank():
        assert Accelerator(compile=True)._compile["backend"] == "inductor"
        assert not Accelerator().compiles


@pytest.mark.parametrize(("wanted", "backend"), [(True, "no"), (False, "inductor")])
def test_compile_must_agree_with_the_dynamo_backend(wanted, backend):
    with as_a_rank(), pytest.raises(ShardwiseError, match=f"--compile is {str(wanted).lower()}, but .* is {backend}"):
        Accelerator(compile=wanted, dynamo_backend=backend)
