"""The stand-in's quantisers and its scatter."""

import random

import numpy as np
import pytest
import torch

from npu_ops import ParametersInvalid, compat

from support.inputs.indexer import scattered
from support.inputs.quantisation import assert_same, gaussian
from support.oracles import quantisation as quant_oracle

X = gaussian(4, 256)


@pytest.mark.parametrize("torch_npu", [None, "A5"], indirect=True)
@pytest.mark.parametrize(
    ("constant", "name"), [("int8", "int8"), ("float8_e4m3fn", "e4m3"), ("float8_e5m2", "e5m2")]
)
def test_the_quantisers_take_the_vendors_constants(torch_npu, constant, name):
    x, dst_type = gaussian(130, 200), getattr(torch_npu, constant)
    for module in (torch_npu, torch.ops.npu):
        actual = module.npu_dynamic_block_quant(x, dst_type=dst_type, row_block_size=128)
        assert_same(actual, quant_oracle.block_quant(x, 128, 128, name))
        codes, scales = module.npu_dynamic_quant(x, dst_type=dst_type)
        assert_same((codes, scales[:, None]), quant_oracle.block_quant(x, 1, 200, name))


@pytest.mark.parametrize("torch_npu", ["A2", "A3"], indirect=True)
@pytest.mark.parametrize("min_scale", [0, 50])
def test_a2_multiplies_by_a_reciprocal(torch_npu, min_scale):
    x, f = gaussian(2, 300, 200), np.float32
    x[0, 1] = 0
    codes, scales = torch_npu.npu_dynamic_block_quant(x, min_scale=min_scale)
    for block, columns in enumerate((slice(0, 128), slice(128, 200))):
        values = x[..., columns].float().numpy()
        amax = np.abs(values).max(-1, keepdims=True)
        factor = np.maximum(f(1) / np.where(amax, amax, f(1)) * f(127), f(min_scale))
        np.testing.assert_array_equal(codes[..., columns], np.rint(values * factor).clip(-127, 127))
        ceiling = f(1 / min_scale) if min_scale else np.inf
        np.testing.assert_array_equal(scales[..., [block]], np.minimum(amax * f(1 / 127), ceiling))
    with compat.install("A5"):
        assert min_scale or not torch.equal(torch_npu.npu_dynamic_block_quant(x)[0], codes)


def nibbles(words):
    """Each int32's eight signed values, lowest first."""
    unsigned = (words.numpy().astype(np.int64)[..., None] >> np.arange(0, 32, 4)) & 15
    return np.where(unsigned > 7, unsigned - 16, unsigned).reshape(*words.shape[:-1], -1)


@pytest.mark.parametrize("torch_npu", [None, "A5"], indirect=True)
@pytest.mark.parametrize(("dst_type", "largest"), [(torch.int8, 127), (torch.quint4x2, 7)], ids=str)
@pytest.mark.parametrize(
    ("mode", "axes"), {"pertoken": 2, "perchannel": 1, "pertensor": None}.items()
)
@pytest.mark.parametrize("smoothed", [False, True])
def test_each_mode_in_int8_and_int4(torch_npu, dst_type, largest, mode, axes, smoothed):
    x = gaussian(2, 5, 24)
    smooth = gaussian(1, 5 if mode == "perchannel" else 24)[0] if smoothed else None
    values = x.float().numpy()
    if smoothed:
        values = values * smooth.float().numpy().reshape((5, 1) if mode == "perchannel" else 24)
    scale = np.abs(values).max(axes, keepdims=True) / np.float32(largest)
    for module in (torch_npu, torch.ops.npu):
        codes, scales = module.npu_dynamic_quant(
            x, smooth_scales=smooth, dst_type=dst_type, quant_mode=mode
        )
        assert codes.is_contiguous()
        assert codes.dtype == (torch.int32 if largest == 7 else torch.int8)
        unpacked = nibbles(codes) if largest == 7 else codes
        np.testing.assert_array_equal(unpacked, np.rint(values / scale))
        assert scales.tolist() == (scale.squeeze(axes) if axes else scale.flatten()).tolist()


@pytest.mark.parametrize("torch_npu", ["A2"], indirect=True)
def test_int4_with_groups(torch_npu):
    x, smooth = torch.tensor([[7, -7, 1, 0, 0, 0, 0, -2]] * 2).half(), torch.ones(2, 8).half()
    smooth[1] = -2
    codes, scales = torch_npu.npu_dynamic_quant(
        x, smooth_scales=smooth, group_index=torch.tensor([1, 2]).int(), dst_type=torch.quint4x2
    )
    assert (codes.tolist(), scales.tolist()) == ([[0xE0000197 - 2**32], [0x20000F79]], [1, 2])
    with pytest.raises(ParametersInvalid, match=r"input: .*multiple of 8 channels.*got 7"):
        torch_npu.npu_dynamic_quant(x[:, :7], dst_type=torch.quint4x2)


BLOCK, ROW = "npu_dynamic_block_quant", "npu_dynamic_quant"
GROUPS = {"smooth_scales": X[:2], "group_index": torch.tensor([1, 4], dtype=torch.int32)}


@pytest.mark.parametrize(
    ("op", "x", "options", "refused_on", "message"),
    [
        (
            BLOCK,
            X,
            {"dst_type": torch.float8_e4m3fn},
            "A2 A3",
            "dst_type: expected int8, got float8",
        ),
        (BLOCK, X.float(), {}, "A2 A3", "x: expected float16 or bfloat16, got float32"),
        (BLOCK, X, {"row_block_size": 128}, "A2 A3", "row_block_size: expected 1, got 128"),
        (BLOCK, X, {"row_block_size": 2}, "A2 A3 A5", "row_block_size: .*got 2"),
        (BLOCK, X, {"col_block_size": 192}, "A2 A3", "col_block_size: expected 128, got 192"),
        (BLOCK, X, {"col_block_size": 32}, "A2 A3 A5", "col_block_size: .*got 32"),
        (BLOCK, X, {"round_mode": "RINT"}, "A2 A3 A5", "round_mode: expected rint, got RINT"),
        (ROW, X, {"dst_type": 291}, "A2 A3", "dst_type: expected int8, got float8_e5m2"),
        (ROW, X, {"dst_type": 290, "dst_type_max": 15}, "A2 A3", "dst_type: .*got hifloat8"),
        (ROW, X, {"dst_type": 290, "dst_type_max": 16}, "A2 A3", "dst_type"),
        (ROW, X, {"quant_mode": "perchannel"}, "A2 A3", "quant_mode: expected pertoken"),
        (ROW, X.float(), {}, "A2 A3 A5", "input: .*got float32"),
        (ROW, X, {"quant_mode": "pertensor"}, "A2 A3", "quant_mode: expected pertoken"),
        (ROW, X, {"smooth_scales": X[0].float()}, "A2 A3 A5", "smooth_scales: expected bfloat16"),
        (ROW, X, GROUPS, "", ""),
        (
            ROW,
            X,
            GROUPS | {"group_index": torch.tensor([1, 4])},
            "A2 A3 A5",
            "group_index: .*int64",
        ),
    ],
)
@pytest.mark.parametrize("chip", [None, "A2", "A3", "A5"])
@pytest.mark.filterwarnings("ignore:.*no hifloat8 kernel")
def test_each_chips_limits(chip, op, x, options, refused_on, message):
    with compat.install(chip):
        if chip in refused_on.split():
            with pytest.raises(ParametersInvalid, match=f"{message}.*the limit on {chip}"):
                getattr(compat.torch_npu, op)(x, **options)
        else:
            assert getattr(compat.torch_npu, op)(x, **options)[0].shape == x.shape


@pytest.mark.parametrize("seed", range(40))
def test_scatter_matches_a_loop(torch_npu, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype = pick.choice(
        [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool]
    )
    shape = [pick.randint(1, 4) for _ in range(pick.randint(1, 4))]
    axes = pick.randint(1, len(shape))
    places = list(np.ndindex(*shape[:axes]))
    indices = (
        torch.tensor(pick.sample(places, pick.randint(0, len(places)))).long().view(1, -1, axes)
    )
    indices[torch.rand(indices.shape) < pick.choice([0, 0.3, 1])] = -1
    target = scattered((torch.randn(shape) * 9).to(dtype), pick)
    updates = (torch.randn(*indices.shape[:-1], *shape[axes:]) * 9).to(dtype)

    expected = target.double()
    for index, update in zip(indices[0].tolist(), updates[0].double(), strict=True):
        if -1 not in index:
            expected[tuple(index)] = update
    scatter = pick.choice([torch_npu, torch.ops.npu]).npu_scatter_nd_update_
    assert scatter(target, indices.to(pick.choice([torch.int32, torch.int64])), updates) is target
    assert torch.equal(target.double(), expected)


def test_scatter_skips_minus_one_also_when_compiled(torch_npu):
    for module in (torch_npu, torch.ops.npu):
        cache = torch.zeros(4, 2)
        write = torch.compile(
            lambda *given, to=module: to.npu_scatter_nd_update_(*given),
            fullgraph=True,
            backend="aot_eager",
        )
        write(cache, torch.tensor([[1], [-1]]), torch.ones(2, 2))
        assert cache.sum(1).tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize("torch_npu", ["A2"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "indices", "updates", "message"),
    [
        (torch.half, [[0], [4]], (2, 2), r"indices\[1, 0\]: .*shape \[4\], got 4"),
        (torch.half, [[0], [-2]], (2, 2), "got -2"),
        (torch.half, [0, 1], (2, 2), "indices: expected 2 or more dimensions"),
        (torch.half, [[0, 0, 0]], (1,), "indices: expected 1 to 2 numbers"),
        (torch.half, [[0.0]], (1, 2), "indices: expected dtype"),
        (torch.half, [[0]], (1, 1), r"updates: expected shape \[1, 2\], got \[1, 1\]"),
        (torch.float8_e4m3fn, [[0]], (1, 2), "input: .*got float8_e4m3fn"),
    ],
)
def test_a_bad_scatter_writes_nothing(torch_npu, dtype, indices, updates, message):
    cache = torch.zeros(4, 2, dtype=dtype)
    with pytest.raises(ParametersInvalid, match=message):
        torch_npu.npu_scatter_nd_update_(
            cache, torch.tensor(indices), torch.ones(updates).to(dtype)
        )
    assert not cache.float().any()
