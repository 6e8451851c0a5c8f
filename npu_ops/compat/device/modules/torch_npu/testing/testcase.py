"""The base class of the vendor's tests."""

import random
import unittest
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from npu_ops.compat.device.modules import missing


def run_tests() -> None:
    unittest.main()


def _on_host(value: Any, like: Any = None) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    dtype = like.dtype if isinstance(like, Tensor) and isinstance(value, Sequence) else None
    return torch.as_tensor(numpy.array(value), dtype=dtype)


class TestCase(unittest.TestCase):
    precision = 1e-5
    npu_device = "npu:0"

    def setUp(self) -> None:
        torch.manual_seed(666)
        random.seed(666)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """As the vendor has it, the tolerance is also the share of elements that may differ."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(pair[0], pair[1], prec, prec16, auto_trans_dtype, message)
            return
        x, y = _on_host(x, y), _on_host(y, x)
        x = x.to(y.dtype) if auto_trans_dtype else x
        super().assertEqual((x.shape, x.dtype), (y.shape, y.dtype), message)
        if x.dtype in (torch.bool, torch.bfloat16):
            torch.testing.assert_close(x, y, rtol=prec16, atol=prec16, msg=message)
            return
        tolerance = prec16 if x.dtype == torch.float16 else prec
        x, y = x.double(), y.double()
        self.assertTrue(torch.equal(x.isnan(), y.isnan()), message or "NaN in different places")
        error = torch.where((x == y) | x.isnan(), 0, (x - y).abs())
        relative = error / torch.maximum(x.abs(), y.abs()).nan_to_num(1).clamp(min=1e-9)
        outside = min(int((~(each <= tolerance)).sum()) for each in (error, relative))
        described = f"{outside} of {x.numel()} elements differ by more than {tolerance}"
        self.assertLessEqual(outside, x.numel() * tolerance, message or described)

    def assertEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: Any = None, message: str = "", **options: object
    ) -> None:
        """Numbers and tensors are equal if they are within `prec`."""
        if isinstance(prec, str):
            prec, message = None, prec
        tolerance = self.precision if prec is None else prec
        if any(isinstance(each, Tensor | numpy.ndarray | float) for each in (x, y)):
            pair = (each.double() for each in (_on_host(x, y), _on_host(y, x)))
            torch.testing.assert_close(
                *pair, rtol=0, atol=tolerance, equal_nan=True, msg=message or None
            )
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple):
            super().assertEqual(len(x), len(y), message)
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, prec, message)
        else:
            super().assertEqual(x, y, message or None)


__getattr__ = missing.attribute_finder(__name__)
