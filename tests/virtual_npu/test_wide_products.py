"""torch.mm with `out_dtype`."""

import pytest
import torch


def test_a_product_of_halves_keeps_its_float32_sum():
    x = torch.tensor([[256, 1]], dtype=torch.bfloat16, device="npu")
    assert torch.mm(x, x.T, out_dtype=torch.float32).item() == 256 * 256 + 1
    with pytest.raises(RuntimeError, match="a result of that dtype or float32"):
        torch.mm(x, x.T, out_dtype=torch.float16)
    with pytest.raises(NotImplementedError, match="expected npu tensors"):
        torch.mm(x.cpu(), x.T.cpu(), out_dtype=torch.float32)
