"""fp8 by table and by arithmetic, for chips that cannot cast it."""

import numpy as np
import pytest
import torch

from npu_ops.formats import fp8

from support.oracles import quantisation as oracle

formats = pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float8_e4m3fn, "e4m3"), (torch.float8_e5m2, "e5m2")]
)


@formats
def test_every_code_decodes(dtype, name):
    codes = torch.arange(256).to(torch.uint8).view(16, 16).T
    expected = oracle.values(name).reshape(16, 16).T
    np.testing.assert_array_equal(fp8.decode(codes.view(dtype)), expected)


@formats
def test_every_value_tie_and_neighbour_encodes(dtype, name):
    sizes = oracle.values(name)[:128].astype(np.float32)
    sizes = sizes[np.isfinite(sizes)]
    points = np.concatenate([sizes, (sizes[1:] + sizes[:-1]) / 2])
    around = [np.nextafter(points, np.float32(to)) for to in (0, sizes[-1])]
    values = np.concatenate([points, *around, [np.float32("nan")]])
    values = np.concatenate([values, -values])
    actual = fp8.encode(torch.from_numpy(values), dtype)
    np.testing.assert_array_equal(actual, oracle.encode(values, name))
