"""The KV cache's modes, and the sizes of their rows."""

import torch

MODES = ("none", "int8", "tq3", "tq4")
TQ_BITS = {"tq3": 3, "tq4": 4}
TQ_BLOCK = 32
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_WIDTH = 1 << 16


def stored_row(mode: str, width: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
    """Return the number and dtype of the items that hold one head's key or value."""
    if mode == "none":
        return width, dtype
    if mode == "int8":
        return width + 8, torch.uint8
    return -(-width // TQ_BLOCK) * (2 + 4 * TQ_BITS[mode]), torch.uint8
