"""How `check` compares quantised values: a neighbour is rounding, and anything further is not."""

import contextlib

import pytest
import torch

from npu_ops.cli.comparison import _compare_tensor


@pytest.mark.parametrize(
    ("dtype", "mxfp4", "first", "second", "close"),
    [
        (torch.uint8, True, 0x00, 0x88, True),
        (torch.uint8, True, 0x21, 0x32, True),
        (torch.uint8, True, 0x01, 0x09, False),
        (torch.uint8, True, 0x07, 0x08, False),
        (torch.uint8, False, 0x0F, 0x10, True),
        (torch.uint8, False, 0x00, 0x10, False),
        (torch.float8_e4m3fn, False, 0x00, 0x81, True),
        (torch.float8_e4m3fn, False, 0x01, 0x81, False),
        (torch.float8_e8m0fnu, False, 0x7F, 0x80, True),
        (torch.int8, False, 0x00, 0xFF, True),
        (torch.int8, False, 0x7F, 0x80, False),
    ],
)
def test_one_changed_byte(dtype, mxfp4, first, second, close):
    pair = torch.zeros(2, 200, dtype=torch.uint8)
    pair[:, 0] = torch.tensor([first, second])
    with contextlib.nullcontext() if close else pytest.raises(AssertionError, match="differ"):
        _compare_tensor(*pair.view(dtype), 1e-4, mxfp4)
