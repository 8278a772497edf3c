"""Holds a kernel to its plain form."""

import torch


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in shapes]


def assert_same_function(found, expected, inputs, tolerance=1e-5):
    """Compare two results and their gradients for `inputs`, relative to each tensor's norm."""
    upstream = torch.randn(expected.shape, dtype=expected.dtype, generator=torch.Generator().manual_seed(1))
    sides = ((result, *torch.autograd.grad(result, inputs, upstream)) for result in (found, expected))
    for index, (ours, theirs) in enumerate(zip(*sides, strict=True)):
        assert ours.shape == theirs.shape, index
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), index


def handwritten_steps(result):
    """Return the names of the custom autograd functions that led to `result`."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    custom = (node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction))
    return {type(node).__name__.strip("_").removesuffix("Backward") for node in custom}
