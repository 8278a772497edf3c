"""One switch for TF32, in matrix products and in cuDNN's convolutions and recurrent layers."""

import torch

_switched_on = False


def set_tf32(wanted: bool | None) -> None:
    """Turn TF32 on or off. With None it is off, unless the script has itself turned it on for products."""
    global _switched_on
    if wanted is None and not _switched_on and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return
    # These set `fp32_precision` too. Setting that alone makes torch raise wherever a library reads these.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = _switched_on = bool(wanted)


def tf32_is_on() -> bool:
    """Return whether a GPU may use TF32 in products or in convolutions."""
    return "tf32" in (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
