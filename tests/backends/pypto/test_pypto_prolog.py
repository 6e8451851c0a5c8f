"""Our fused PyPTO prolog in the interpreter. Each form also goes through the compiler."""

import pytest
import torch

from npu_ops import BackendUnavailable, indexer_prolog
from npu_ops.backends import BACKENDS

from support.inputs.indexer import prolog_inputs
from support.inputs.pypto import assert_prolog, filled_caches

pytestmark = pytest.mark.ascend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_runs(given, **options):
    before = filled_caches(given)
    assert_prolog(given, before, indexer_prolog(**given, **options, backend="pypto"), **options)


def test_at_v32s_shape_with_slots_outside_the_cache(monkeypatch):
    given = prolog_inputs(19, 64, dtype=torch.bfloat16)
    given["key_scale_cache"] = given["key_scale_cache"].half()
    given["cos"], given["sin"] = (given[x].repeat(1, 2)[:, :32] for x in ("cos", "sin"))
    given["query"][2, 5] *= 1e-7  # under the floor
    given["query"][2, 6] = 0
    # No token has the first or last slot, to which the others might be clamped.
    given["slots"] = torch.randperm(38)[:19] + 1
    given["slots"][[0, 3, 9, 10, 11, 18]] = torch.tensor([-1, 40, 2**32, -(2**32), 2**31, -1])
    monkeypatch.setitem(BACKENDS, "pypto", BACKENDS["pypto"]._replace(checks_values=True))
    assert_runs(given)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 32, 128, 32, torch.half), {"interleaved": True, "eps": 0.5}),
        ((3, 3, 64, 8, torch.float32, torch.float32), {"interleaved": True, "rope_last": True}),
        ((9, 5, 96, 16, torch.half, torch.bfloat16), {"hadamard": False, "rope_last": True}),
        ((1, 128, 256, 128), {}),
    ],
    ids=["GLM", "float32 cache", "no transform", "largest"],
)
def test_other_forms(shape, options):
    given = prolog_inputs(*shape)
    given["slots"] = given["slots"].int()
    given["slots"][1:2] = -1
    assert_runs(given, **options)


def test_nan_and_infinity_are_left_out_of_the_scale():
    given = prolog_inputs(2, 1, 32, 8)
    given["query"][0, 0, 20:23] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    given["query"][0, 0, 23] = 254
    given["key"][1, 0] = torch.nan
    filled_caches(given)
    query, scale, _ = indexer_prolog(**given, hadamard=False, backend="pypto")
    assert (query[0, 0, 20:24].tolist(), scale[0, 0]) == ([0, 127, -127, 127], 2)
    slot = given["slots"][1]
    assert not given["key_cache"].flatten(0, 1)[slot].any()
    assert given["key_scale_cache"].flatten()[slot] == torch.tensor(1e-4) / 127


@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ({"cache": torch.float8_e4m3fn}, {}, "only int8 or floats"),
        ({"heads": 129}, {}, "heads: .*got 129"),
        ({"width": 16, "pairs": 8}, {}, "channels a head: .*got 16"),
        ({"pairs": 0}, {}, "pairs that take rope: .*got 0"),
        ({}, {"interleaved": True, "hadamard": False}, "only with hadamard"),
        ({}, {"use_ue8m0": True}, "does not implement use_ue8m0"),
        ({}, {"key_cache": torch.zeros(6, 2, 1, 132).char()[..., :128]}, "contiguous caches"),
    ],
)
def test_what_the_kernel_does_not_take(shape, change, reason):
    with pytest.raises(BackendUnavailable, match=reason):
        indexer_prolog(**prolog_inputs(**shape) | change, backend="pypto")
