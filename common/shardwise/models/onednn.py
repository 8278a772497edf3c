"""Sends float32 matrix products to oneDNN on the processors where torch's default, MKL, runs at half the speed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


def fast_products(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context in which matrix products are in full precision, even under autocast, and take the fastest route."""
    if torch.compiler.is_compiling() or device.type != "cpu" or not is_faster_and_exact():
        return torch.autocast(device.type, enabled=False)
    return _through_onednn()


@functools.cache
def is_faster_and_exact() -> bool:
    """Whether this is an AMD processor with AVX-512, for which MKL has only AVX2 kernels, and oneDNN keeps all bits."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_zen = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and not cpu.get("amx_tile")
    if not (is_zen and torch.backends.mkldnn.is_available()):
        return False
    needs_all_bits = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with _through_onednn():
        return torch.equal(needs_all_bits @ identity, needs_all_bits)


@contextlib.contextmanager
def _through_onednn() -> Iterator[None]:
    # torch hands float32 products to oneDNN only when they are allowed to use bfloat16.
    # oneDNN takes up that permission on AMX units alone, and elsewhere computes in float32.
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = setting.fp32_precision
    is_ours = previous != "bf16"  # else the user or another thread set it, and it is theirs to restore
    if is_ours:
        setting.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
            yield
    finally:
        if is_ours:
            setting.fp32_precision = previous
