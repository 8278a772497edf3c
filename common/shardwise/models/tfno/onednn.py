"""Sends float32 matrix products to oneDNN on the processors where torch's default, MKL, runs at half the speed."""

import contextlib
import functools
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """Products inside are in full precision on the fastest route. Autocast is off."""
    route = _through_onednn() if device.type == "cpu" and is_faster_and_exact() else contextlib.nullcontext()
    with torch.autocast(device.type, enabled=False), route:
        yield


@functools.cache
def is_faster_and_exact() -> bool:
    """Whether this is an AMD processor with AVX-512, for which MKL has only AVX2 kernels, and oneDNN keeps all bits."""
    cpu = getattr(torch.cpu, "get_capabilities", dict)()
    is_zen = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and not cpu.get("amx_tile")
    if not (is_zen and torch.backends.mkldnn.is_available()):
        return False
    needs_all_bits = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False), _through_onednn():
        return torch.equal(needs_all_bits @ identity, needs_all_bits)


@contextlib.contextmanager
def _through_onednn() -> Iterator[None]:
    # torch hands float32 products to oneDNN only when they are allowed to use bfloat16.
    # oneDNN takes up that permission on AMX units alone, and elsewhere computes in float32.
    setting = torch.backends.mkldnn.matmul
    previous = setting.fp32_precision
    if previous == "bf16":  # set by the user or by another thread, and theirs to restore
        yield
        return
    setting.fp32_precision = "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = previous
