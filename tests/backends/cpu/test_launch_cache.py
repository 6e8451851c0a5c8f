"""A call that repeats an earlier one's shapes reuses its launch. That must never show."""

import pytest
import torch

from npu_ops import (
    ParametersInvalid,
    dispatch,
    lightning_indexer,
    lightning_indexer_scores,
    packed_views,
    topk,
    write_packed_cache,
)

from support.inputs.indexer import assert_matches_oracle, random_requests, stored


def problem(seed, **options):
    requests = random_requests([30, 30], [2, 2], seed=seed, **options)
    return requests, stored(requests, page_size=8)


@pytest.fixture
def full_runs(monkeypatch):
    """Lists the calls that took the whole path."""
    runs, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *call: runs.append(call[0]) or run(*call))
    return runs


def test_new_tensors_of_the_same_shapes_skip_the_checks(isa, full_runs):
    assert_matches_oracle(*problem(0), exact=True)
    full_runs.clear()
    assert_matches_oracle(*problem(1), exact=True)
    assert full_runs == []


def test_so_do_parameters(isa, full_runs):
    results = [topk(torch.nn.Parameter(torch.eye(11)[row]), 1) for row in range(3)]
    assert torch.cat(results).tolist() == [0, 1, 2]
    assert full_runs == ["topk"]


def test_so_do_the_parts_of_a_packed_cache(isa, full_runs):
    for cache in torch.zeros(3, 7, 1, 1, 640, dtype=torch.uint8):
        write_packed_cache(
            packed_views(cache, "ascend_v4"), torch.tensor([6]), torch.ones(1, 1, 512)
        )
        assert cache[6].any()
    assert full_runs == ["write_packed_cache"]


def test_a_write_does_not_reach_a_lazy_copy(isa):
    for _ in range(2):
        original = torch.zeros(1, 1, 1, 4)
        copy = torch._lazy_clone(original)
        write_packed_cache(copy, torch.tensor([0]), torch.ones(1, 1, 4))
        assert (copy.sum(), original.sum()) == (4, 0)


def test_results_are_new_tensors(isa):
    results = [topk(torch.eye(4)[row], 1) for row in range(4)]
    assert torch.cat(results).tolist() == [0, 1, 2, 3]


def test_values_are_checked_every_time(isa):
    _, arguments = problem(0)
    out = torch.zeros(2, 2, 1, 4, dtype=torch.int32)
    for _ in range(2):
        lightning_indexer(**arguments, top_k=4, out=out)
    arguments["block_table"][1, 2] = 8
    with pytest.raises(ParametersInvalid, match=r"block_table\[1, 2\].*got 8"):
        lightning_indexer(**arguments, top_k=4, out=out.fill_(77))
    assert (out == 77).all()


def test_each_part_of_the_signature_counts(isa):
    square = torch.randn(6, 6).half()
    views = [square, square.T, square[:5], square.view(torch.bfloat16), torch._neg_view(square)]
    for _ in range(2):
        for scores in views:
            for k, in_order in [(3, True), (3, False), (4, True)]:
                expected = topk(scores, k, sorted=in_order, backend="reference")
                assert torch.equal(topk(scores, k, sorted=in_order), expected)


def test_changed_settings_take_effect(monkeypatch, full_runs):
    scores = torch.randn(1237)
    for variable, value in [("NPU_OPS_CPU_ISA", "scalar"), ("NPU_OPS_BACKEND", "reference")]:
        topk(scores, 3)
        full_runs.clear()
        monkeypatch.setenv(variable, value)
        topk(scores, 3)
        assert full_runs == ["topk"]


def test_one_tensor_in_two_places_and_then_two_tensors(isa):
    requests, arguments = problem(0, heads=7)
    lightning_indexer_scores(**arguments | {"query_scale": arguments["weights"]})
    assert_matches_oracle(requests, arguments, exact=True)


def test_inputs_that_need_a_copy_are_copied_every_time(isa):
    for seed in range(3):
        assert_matches_oracle(*problem(seed, factors=torch.float8_e4m3fn), exact=True)
        scores = torch.randn(3, 4, 20).transpose(0, 1)
        assert torch.equal(topk(scores, 5).long(), scores.topk(5).indices)


def test_a_strided_out_is_filled_every_time(isa):
    for seed in range(3):
        _, arguments = problem(seed)
        out = torch.zeros(2, 2, 1, 8, dtype=torch.int32)[..., ::2]
        lightning_indexer(**arguments, top_k=4, out=out)
        assert torch.equal(out, lightning_indexer(**arguments, top_k=4))


def test_an_out_that_comes_to_overlap_an_input(isa):
    _, arguments = problem(0)
    expected = lightning_indexer_scores(**arguments, out=torch.zeros(2, 2, 1, 32))
    out = torch.zeros_like(expected)
    arguments["weights"] = out.view(-1)[-16:].view(2, 2, 4).copy_(arguments["weights"])
    assert torch.equal(lightning_indexer_scores(**arguments, out=out), expected)


def test_more_shapes_than_are_kept(isa):
    for n in [*range(1, 600), 1]:
        assert topk(torch.arange(float(n)), 1).item() == n - 1
