"""The names that configs give to low precisions."""

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
