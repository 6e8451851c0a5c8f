"""What the triton back end alone promises. With no GPU, it is interpreted and compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, dispatch, testing
from npu_ops.backends import BACKENDS

from support import triton_fixture
from support.inputs.attention import assert_attends_as_oracle, random_request
from support.inputs.attention import stored as stored_for_attention
from support.inputs.indexer import random_requests, stored
from support.inputs.quantisation import HIFLOAT8, every_value

pytestmark = [
    pytest.mark.skipif(not triton_fixture.NAMES, reason="needs the extra `triton`"),
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]


@pytest.fixture
def unchecked(backend, monkeypatch):
    """As on a device, where nothing reads the values first."""
    monkeypatch.setattr(dispatch, "checks_values_on", lambda device_type: False)


@pytest.mark.parametrize("page_size", [4, 128])
@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_keys_on_a_bad_page_are_never_selected(unchecked, page_size, bad):
    given = stored(random_requests([3 * page_size], [1]), "TND", page_size, 0, torch.int64)
    expected = npu_ops.lightning_indexer_scores(**given)
    expected[..., page_size : 2 * page_size] = -torch.inf
    given["block_table"][0, 1] = bad
    assert torch.equal(npu_ops.lightning_indexer_scores(**given), expected)
    indices = npu_ops.lightning_indexer(**given, top_k=2 * page_size + 2)
    testing.assert_valid_selection(indices, expected, rtol=0)
    unscored = npu_ops.lightning_indexer(**given, top_k=3 * page_size, sorted=False)
    present = [*range(page_size), *range(2 * page_size, 3 * page_size)]
    assert unscored.flatten().tolist() == present + [-1] * page_size


@pytest.mark.parametrize("page_size", [None, 4])
def test_wild_lengths_stay_inside_the_tensors(unchecked, page_size):
    given = stored(random_requests([8, 8], [1, 1]), "TND", page_size)
    given |= {"key_lens": [2**40, -5], "query_lens": [1, 7]}
    indices = npu_ops.lightning_indexer(**given, top_k=20, sorted=False).flatten(1).tolist()
    held = 8 if page_size else 16
    assert indices == [[*range(held), *[-1] * (20 - held)], [-1] * 20]
    assert npu_ops.topk(torch.ones(2, 2), 3, [9, -1]).tolist() == [[0, 1, -1], [-1] * 3]


def test_bad_positions_and_pages_are_not_attended(unchecked):
    [request] = requests = [random_request(12, 1, k=6)]
    request.indices = torch.tensor([[[1, 12, 5, -7, 2**32 + 2, 9]]])
    given = stored_for_attention(requests, page_size=4, index_dtype=torch.int64)
    given["block_table"][0, 1] = 3
    request.indices = torch.tensor([[[1, 9]]])
    assert_attends_as_oracle(requests, given, 0.2)


def test_bad_slots_are_not_written(unchecked):
    room, scales, slots = torch.zeros(4, 2, 1, 4), torch.zeros(4, 2, 1), [4, -2, 1, 2**32]
    npu_ops.write_cache(room[1:3], slots, torch.ones(4, 1, 4))
    codes = room.char() * 0
    npu_ops.write_quantised_cache(codes[1:3], scales[1:3], slots, torch.ones(4, 1, 4))
    for written in (room, codes, scales):
        assert written.view(8, -1).any(1).nonzero().tolist() == [[3]]
    assert npu_ops.positions_to_slots([[[[0, 2, 4, -3]]]], [[5, -1]], 2).flatten().tolist() == [
        10,
        -1,
        -1,
        -1,
    ]


def kernel_tuples():
    assert BACKENDS["triton"].kernels  # imports them
    package = "npu_ops.backends.triton."
    modules = [x for name, x in sys.modules.items() if name.startswith(package)]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    return [x for x in classes if hasattr(x, "_fields") and x.__module__.startswith(package)]


def test_nested_tuples_end_in_a_constant(backend):
    """Otherwise Triton 3.6 forgets the inner tuples' constants in a loop, and misreads strides."""
    import triton.language as tl

    fields = [list(x.__annotations__.values()) for x in kernel_tuples()]
    nested = [kinds for kinds in fields if "views.View" in str(kinds)]
    assert len(nested) >= 5
    assert [kinds for kinds in nested if kinds[-1] is not tl.constexpr] == []


def test_no_tuple_has_a_field_that_tritons_own_tuple_hides(backend):
    """The interpreter would read the field, and the compiler the list of all fields."""
    hidden = {"values", "type"}
    assert [x for x in kernel_tuples() if hidden & set(x._fields)] == []


def test_hifloat8(backend):
    x = every_value(torch.bfloat16)[::7][:8192].view(2, -1)
    options = HIFLOAT8 | {"col_block_size": 64, "min_scale": 1.0}
    wide = options | {"col_block_size": 4096}
    for given, settings in ((x[:, :1024], options), (x, wide)):
        expected = npu_ops.npu_dynamic_block_quant(given, **settings)
        actual = npu_ops.npu_dynamic_block_quant(given, **settings | {"backend": "triton"})
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    codes, one = torch.arange(256).byte().view(2, 128), torch.ones(2, 1)
    values = [npu_ops.block_dequant(codes, one, backend=name) for name in ("triton", "reference")]
    torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)


def test_a_call_outside_the_limits_is_refused_with_the_reason(backend, monkeypatch):
    monkeypatch.undo()
    if triton_fixture.HAS_GPU:
        device = "cuda"
        with pytest.warns(UserWarning, match="slow reference .triton: scores: expected float16"):
            npu_ops.topk(torch.ones(3, dtype=torch.double, device=device), 1)
    else:
        device = "cpu"
    given = testing.indexer_inputs([3], heads=129, device=device)
    with pytest.raises(BackendUnavailable, match="heads: expected 1 to 128, got 129"):
        npu_ops.lightning_indexer(**given, backend="triton")


def test_the_kernels_compile_for_an_h100_and_new_lengths_reuse_them(backend):
    settings = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    settings["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parents[n]) for n in (2, 3))
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py")]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    first, *later = report["counts"]
    assert first >= 21
    assert later == [first] * 2
    portable = [form for form, files in report["files"].items() if "hopper" not in str(files)]
    assert portable == ["top-k of 256K", "MXFP4 in small pages", "V4, in float32"]
