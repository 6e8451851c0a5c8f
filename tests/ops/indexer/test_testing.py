"""npu_ops.testing: its comparators must be able to fail."""

import pytest
import torch

from npu_ops import ParametersInvalid, lightning_indexer, testing

from support.inputs.indexer import DTYPES, LAYOUTS

INF, NAN = torch.inf, torch.nan
SCORES = torch.tensor([[5.0, 1.0, 3.0, 3.00001, -INF, NAN]])


@pytest.mark.parametrize("chosen", [[0, 3], [0, 2], [0, 2, 3, 1, 5, -1, -1], []])
def test_valid_selections_pass(chosen):
    testing.assert_valid_selection(torch.tensor([chosen]), SCORES)


@pytest.mark.parametrize(
    ("chosen", "fault"),
    [
        ([0, 1], "beats a chosen one"),
        ([0, 3, 2, 5], "beats a chosen one"),
        ([0, 0], "chosen twice"),
        ([0, -1], "not a position"),
        ([0, 6], "not a position"),
        ([0, 4], "does not see"),
        ([0, 3, 2, 1, 5, 4], "not -1"),
        ([3, 0], "a better key after a worse one"),
    ],
)
def test_wrong_selections_fail(chosen, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.assert_valid_selection(torch.tensor([chosen]), SCORES)


def test_order_and_tolerance_options():
    testing.assert_valid_selection(torch.tensor([[3, 0]]), SCORES, sorted=False)
    with pytest.raises(AssertionError, match="beats"):
        testing.assert_valid_selection(torch.tensor([[0, 2]]), SCORES, rtol=0)


@pytest.mark.parametrize(("column", "value"), [(1, 1.01), (1, NAN), (4, 0), (4, INF), (5, 0)])
def test_scores_that_differ_fail(column, value):
    changed = SCORES * (1 + 1e-5)
    testing.assert_scores_close(changed, SCORES)
    changed[0, column] = value
    with pytest.raises(AssertionError, match=rf"1 differ; at \[0, {column}\]"):
        testing.assert_scores_close(changed, SCORES)


def test_shapes_are_never_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        testing.assert_scores_close(SCORES[0], SCORES)
    with pytest.raises(AssertionError, match="do not fit"):
        testing.assert_valid_selection(torch.tensor([0]), SCORES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [None, 4])
def test_inputs_are_seeded_and_fit_the_op(dtype, layout, page_size):
    def select(seed):
        options = {"dtype": dtype, "layout": layout, "page_size": page_size, "seed": seed}
        return lightning_indexer(**testing.indexer_inputs([30, 0], [2, 1], **options))

    assert (select(1) >= 0).sum() == 29 + 30
    assert torch.equal(select(1), select(1))
    assert not torch.equal(select(1), select(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_lens": [5, -1]}, r"key_lens: .*got \[5, -1\]"),
        ({"query_lens": [1]}, "query_lens: expected 2 lengths"),
        ({"query_lens": -1}, "query_lens: .*-1"),
        ({"page_size": 0}, "page_size: .*got 0"),
        ({"dtype": torch.int32}, "dtype: .*got torch.int32"),
    ],
)
def test_bad_options_for_inputs(options, message):
    with pytest.raises(ParametersInvalid, match=message):
        testing.indexer_inputs(**{"key_lens": [5, 5]} | options)


def test_decode_inputs_refuses_what_decode_cannot_take():
    with pytest.raises(ParametersInvalid, match="TND layout"):
        testing.decode_inputs(testing.indexer_inputs([5]))
    with pytest.raises(ParametersInvalid, match=r"equal query_lens, got \[1, 3\]"):
        testing.decode_inputs(testing.indexer_inputs([5, 5], [1, 3], layout="TND"))
