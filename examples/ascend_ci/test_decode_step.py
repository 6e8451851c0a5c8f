"""Tests decode_step.py on a CPU, as each Ascend chip:  scripts/test.sh examples/ascend_ci"""

import pytest
import torch

from npu_ops import ParametersInvalid, compat

compat.install()  # before anything imports torch_npu; in a project, this goes in conftest.py

from decode_step import PAGE_SIZE, WIDTH, IndexCache  # noqa: E402

KEYS, NEEDLE = 200, 150


def find_the_needle(code: torch.dtype) -> torch.Tensor:
    """One key points the way of every query head, so it must be among those selected."""
    torch.manual_seed(0)
    keys = torch.randn(KEYS, WIDTH).bfloat16()
    table = torch.tensor([[2, 0]], dtype=torch.int32)
    positions = torch.arange(KEYS)
    cache = IndexCache(3, code, keys.device)
    cache.write(keys, table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE)

    query = (keys[NEEDLE] + torch.randn(1, 64, WIDTH)).bfloat16()
    key_lens = torch.tensor([KEYS], dtype=torch.int32)
    return cache.select(query, torch.ones(1, 64), key_lens, table, count=8)[0]


@pytest.mark.parametrize("chip", ["A2", "A3", "A5"])
def test_the_needle_is_selected(chip: str) -> None:
    with compat.install(chip):
        assert NEEDLE in find_the_needle(torch.int8)


def test_only_some_chips_put_the_best_key_first() -> None:
    with compat.install("A3"):
        assert find_the_needle(torch.int8)[0] == NEEDLE
    with compat.install("A5"):
        assert find_the_needle(torch.int8)[0] != NEEDLE


def test_an_fp8_cache_needs_a5() -> None:
    with compat.install("A5"):
        assert NEEDLE in find_the_needle(torch.float8_e4m3fn)
    with compat.install("A2"), pytest.raises(ParametersInvalid, match="dst_type: expected int8"):
        find_the_needle(torch.float8_e4m3fn)
