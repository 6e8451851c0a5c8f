"""Inputs for the quantisation tests, and their one comparison."""

import numpy as np
import torch

INPUTS = [torch.bfloat16, torch.float16, torch.float32]
CODES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# hifloat8 has only the reference; the keyword beats the environment that the fixtures set.
HIFLOAT8 = {"dst_type": 290, "round_mode": "round", "backend": "reference"}


def every_value(dtype):
    return torch.arange(65536).to(torch.int16).view(dtype)


def gaussian(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def awkward(shape, dtype, random):
    """Rows of any size from subnormal to huge, some all zero, with a few special values."""
    torch.manual_seed(random.getrandbits(32))
    reach = random.choice([2, 20 if dtype == torch.float16 else 145])
    sizes = 2.0 ** torch.randint(-reach, min(reach, 127), (*shape[:-1], 1)).double()
    x = (torch.randn(shape) * sizes * (torch.rand(sizes.shape) > 0.1)).to(dtype)
    for _ in range(random.choice([0, 0, 4]) if x.numel() else 0):
        special = random.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, torch.finfo(dtype).max])
        x.view(-1)[random.randrange(x.numel())] = special
    return x


def assert_same(actual, expected):
    """(codes, scales) from an op, and from the oracle."""
    codes, scales = actual
    assert scales.dtype == torch.float32
    np.testing.assert_array_equal(scales.numpy(), expected[1], strict=True)
    np.testing.assert_array_equal(codes.view(torch.uint8).numpy(), expected[0], strict=True)
