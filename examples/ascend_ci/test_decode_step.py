"""Tests decode_step.py on the virtual NPU, as each chip:  scripts/test.sh examples/ascend_ci"""

# mypy: disable-error-code="attr-defined"
import pytest
import torch
from decode_step import PAGE_SIZE, WIDTH, IndexCache, captured

from npu_ops import compat

KEYS, NEEDLE = 200, 150


class Haystack:
    """One key points the way of every query head, so it must be among those selected."""

    def __init__(self, code: torch.dtype = torch.int8) -> None:
        torch.manual_seed(0)
        self.keys = torch.randn(KEYS, WIDTH).bfloat16().npu()
        self.query = self.keys[NEEDLE] + torch.randn(1, 64, WIDTH).bfloat16().npu()
        self.weights = torch.ones(1, 64).npu()
        self.key_lens = torch.tensor([KEYS], dtype=torch.int32).npu()
        self.table = torch.tensor([[2, 0]], dtype=torch.int32).npu()
        positions = torch.arange(KEYS).npu()
        slots = self.table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        self.cache = IndexCache(3, code)
        self.cache.write(self.keys, slots)

    def search(self) -> torch.Tensor:
        return self.cache.select(self.query, self.weights, self.key_lens, self.table, count=8)[0]


def test_the_needle_is_selected(chip: str) -> None:
    selected = Haystack().search().tolist()
    assert NEEDLE in selected
    assert (selected[0] == NEEDLE) == (chip != "A5")  # an A5 does not put the best key first


def test_a_graph_follows_its_inputs(chip: str) -> None:
    haystack = Haystack()
    search = captured(haystack.search)
    assert NEEDLE in search().tolist()
    haystack.key_lens.fill_(NEEDLE)
    assert NEEDLE not in search().tolist()


def test_a_step_never_waits_for_the_card(chip: str) -> None:
    haystack = Haystack()
    with compat.trace() as trace:
        haystack.search()
    assert trace.launches.total() == 5
    assert not trace.synchronisations


# Three mistakes that a mock would let through, and that a card would not.


def test_fp8_on_an_a2() -> None:
    with compat.install("A5", device=True):
        assert NEEDLE in Haystack(torch.float8_e4m3fn).search().tolist()
    with compat.install("A2", device=True), pytest.raises(RuntimeError, match=r"float8_e4m3fn.*A2"):
        Haystack(torch.float8_e4m3fn)


def test_item_inside_a_graph(chip: str) -> None:
    haystack = Haystack()
    with pytest.raises(RuntimeError, match="cannot capture a host synchronisation"):
        captured(lambda: haystack.search()[: int(haystack.key_lens.item())])


def test_a_tensor_left_on_the_cpu(chip: str) -> None:
    haystack = Haystack()
    haystack.table = torch.tensor([[2, 0]], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="query on npu:0 and block_table on cpu"):
        haystack.search()
