"""The graph network's steps against their formulas in float64: plain, in Triton's interpreter, and on a GPU."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

from kernel_checks import handwritten_steps
from shardwise.kernels import plain_kernels
from shardwise.kernels.graph import operators
from shardwise.kernels.graph.checking import checked
from shardwise.kernels.graph.steps import EdgeEnds, Gathered, add_silu, edge_ends, linear_norm, linear_norm_sum

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
FUSED = {"AddSiLU", "Norm", "NormSum"}
pytestmark = pytest.mark.filterwarnings("error:The Triton kernel")  # or its plain form would pass in its place


def check_steps(device, dtype, width, batch, edges=41, nodes=5):
    """Hold each step to its formula, and return the names of the hand-written backward passes that ran."""
    generator, seen = torch.Generator().manual_seed(0), set()
    # Node 1 has most of the edges, and the first and the last have none.
    senders = torch.randint(-nodes, nodes - 1, (edges,), generator=generator).clamp(min=1)
    receivers = senders.sort().values
    sending, receiving = EdgeEnds(senders.to(device), nodes), edge_ends(receivers.to(device), nodes, is_sorted=True)
    node, edge, static_node, static_edge = ((rows, size, width) for size in (batch, 1) for rows in (nodes, edges))
    layers = (width, width), (width,), (width,), (width,)

    def check(step, formula, *shapes):
        values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        ours, exact = ([v.to(kind, copy=True).requires_grad_() for v in values] for kind in (device, torch.float64))
        found, expected = (torch.cat(r) if isinstance(r, tuple) else r for r in (step(*ours), formula(*exact)))
        assert found.dtype == dtype
        seen.update(handwritten_steps(found))
        upstream = torch.randn(expected.shape[::-1], generator=generator).to(dtype).permute(2, 1, 0)
        found = found, *torch.autograd.grad(found, ours, upstream.to(device))
        expected = expected, *torch.autograd.grad(expected, exact, upstream.double())
        for index, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
            assert actual.shape == wanted.shape, index
            assert (actual.cpu() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm(), index

    def normed(x, weight, shift, *affine):
        return F.layer_norm(F.linear(x, weight, shift), (width,), *affine)

    def summed(messages, index):
        return messages.new_zeros(node).index_add(0, index, messages)

    for shapes in (node, node, edge), (node, static_node, static_edge), (static_node, static_node, edge):
        check(
            lambda a, b, c: add_silu(Gathered(a, sending), Gathered(b, receiving), c),
            lambda a, b, c: F.silu(a[senders] + b[receivers] + c),
            *shapes,
        )
    check(add_silu, lambda a, b: F.silu(a + b), edge, static_edge)
    check(lambda x, *rest: linear_norm(x, rest), normed, edge, *layers)
    for residual in edge, static_edge:
        check(lambda r, x, *rest: linear_norm(x, rest, r), lambda r, *rest: r + normed(*rest), residual, edge, *layers)
        check(
            lambda r, x, *rest: linear_norm_sum(x, rest, receiving, dtype, r),
            lambda r, *rest: (summed(normed(*rest), receivers), r + normed(*rest)),
            *(residual, edge, *layers),
        )
    check(
        lambda x, *rest: linear_norm_sum(x, rest, sending, dtype),
        lambda *rest: summed(normed(*rest), senders),
        *(edge, *layers),
    )
    return seen


def test_plain_forms():
    assert not check_steps("cpu", torch.float32, 6, 2) & FUSED


def test_kernels_in_the_interpreter():
    """In a process of its own, since Triton reads the variable on import."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1", "SHARDWISE_PLAIN_KERNELS": "0"}
    subprocess.run([sys.executable, __file__], env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


@pytest.mark.parametrize("name", operators.TILES)
def test_kernels_compile_for_sm_90(name, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from shardwise.kernels.graph import programs

    def kind(argument):
        if argument.isupper():
            return "constexpr"
        if argument.endswith(("rows", "batch")):
            return "i32"
        if argument.endswith(("index", "order", "offsets")):
            return "*i64"
        return "*fp32" if argument in ("shift", "weight", "bias", "partials") else "*bf16"

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, constants = getattr(programs, name), operators.launch_options(name, 512)
    options = {"num_warps": constants.pop("num_warps")}
    source = triton.compiler.ASTSource(kernel, {argument: kind(argument) for argument in kernel.arg_names}, constants)
    code = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm
    assert code["cubin"] and "atom." not in code["ptx"]


@pytest.mark.parametrize("fault", ["differs", "failed"])
def test_a_faulty_kernel_gives_way_to_its_plain_form(fault):
    def faulty(a, *_):
        total, out = 2 * a, F.silu(2 * a)
        out[-1, 0, 0 if fault == "differs" else 9] += 0.01
        return [total, out]

    rows, run = torch.linspace(-2, 2, 4000).view(-1, 1, 4), checked("add_silu", faulty)
    run(rows / 0, None, rows, None, None, None)  # an overflow gives no verdict
    with pytest.warns(UserWarning, match=f"add_silu {fault}"):
        first = run(rows, None, rows, None, None, None)
    for _, out in first, run(rows, None, rows, None, None, None):
        assert torch.equal(out, F.silu(2 * rows))


def test_the_switch_forces_the_plain_form():
    rows = torch.empty(3, 1, 4, device="meta", requires_grad=True)
    assert handwritten_steps(add_silu(rows, rows)) == {"AddSiLU"}
    with plain_kernels():
        assert not handwritten_steps(add_silu(rows, rows))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype, width, batch",
    [(torch.float32, 3, 1), (torch.float32, 1100, 3), (torch.bfloat16, 512, 1), (torch.float16, 24, 2)],
)
def test_kernels_on_a_gpu(dtype, width, batch):
    assert check_steps("cuda", dtype, width, batch, edges=3001, nodes=200) == FUSED


@pytest.mark.gpu
def test_kernels_reach_past_two_to_the_31():
    """The last rows of a tensor that large give what they give alone."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of the GPU")
    width, degree, tail = 512, 4, 64
    large = torch.randn(2**31 // width + tail, 1, width, device="cuda", dtype=torch.bfloat16)
    vectors = list(torch.randn(3, width, device="cuda"))

    def last_rows(x):
        rows = torch.arange(len(x), device="cuda")
        offsets = edge_ends(rows // degree, len(x) // degree, is_sorted=True).offsets
        for name, *arguments in (
            ("add_silu", x, None, x, rows, None, None),
            ("sum_by_node", x, x, rows, offsets),
            ("norm", x, *vectors, x),
            ("norm_sum", x, *vectors, x, None, offsets, x.dtype),
            ("norm_backward", x, *vectors[:2], x, x, rows),
        ):
            kernel = operators.KERNELS[name]  # unchecked, since the plain form would need far more memory
            yield [result[-tail // degree :].clone() for result in kernel(*arguments) if result.ndim == 3]

    torch.testing.assert_close(list(last_rows(large)), list(last_rows(large[-tail:])))


if __name__ == "__main__":
    warnings.filterwarnings("error", "The Triton kernel")
    assert check_steps("cpu", torch.float32, 6, 2) == FUSED
