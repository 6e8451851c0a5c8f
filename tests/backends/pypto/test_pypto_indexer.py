"""Our PyPTO indexer in the interpreter. Each new shape or tiling also goes through the compiler."""

import json

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, LightningIndexerConfigs, ParametersInvalid, testing
from npu_ops.backends import BACKENDS
from npu_ops.backends.pypto import simulator
from npu_ops.bench import modelled
from npu_ops.cli import main

from support.inputs.indexer import assert_selects_as_oracle, by_request, random_requests, stored
from support.inputs.pypto import (
    SMALL,
    SMALL_SHAPE,
    assert_decodes,
    decode_arguments,
    decode_problem,
)
from support.oracles import indexer as oracle

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize(
    ("key_lens", "tokens"),
    [([65536, 971, 0, 1, 8192, 8193, 2048], 3), ([140_000], 1)],
    ids=["ragged", "past 131072 keys"],
)
def test_at_v32s_shape(key_lens, tokens):
    assert_decodes(*decode_problem(key_lens, tokens))


def test_seven_tokens_around_every_boundary():
    edges = [32, 40, 128, 256, 1024, 2048]
    key_lens = [0, 3, 7, 3000, *(edge + past for edge in edges for past in (0, 1, 5))]
    assert_decodes(*decode_problem(key_lens, 7, **SMALL_SHAPE), **SMALL)


def test_with_pyptos_own_configuration():
    configs = LightningIndexerConfigs(
        c1_tile=[64, 64, 128, 128, 128, 128],
        c2_tile=[128, 128, 64, 64, 128, 128],
        cube_l1_reuse_setting={0: 16},
        vec_nbuffer_setting={-1: 16},
    )
    unroll_list = [128, 64, 32, 16, 8, 4, 1]
    assert_decodes(*decode_problem([16383, 300], 2), configs=configs, unroll_list=unroll_list)


def test_nan_infinity_and_ties_give_distinct_visible_positions():
    requests, page_size = decode_problem([300, 45, 300, 5], 2, **SMALL_SHAPE)
    for request in requests:
        request.weights = request.weights.abs()
    requests[0].key_scale[10:] = torch.nan
    requests[0].key_scale[200:220] = -torch.inf
    requests[1].key_scale[:] = torch.nan
    requests[2].key_scale[:-12] = 0
    requests[3].weights[0] = torch.inf  # which must not reach the other token of its group
    given = decode_arguments(requests, page_size)
    indices = npu_ops.lightning_indexer_decode(**given, **SMALL, backend="pypto")[:, 0].tolist()
    expected = npu_ops.lightning_indexer_decode(**given, **SMALL, backend="reference")[
        :, 0
    ].tolist()

    for row, seen in zip(indices, [299, 300, 44, 45, 299, 300, 4, 5], strict=True):
        chosen = min(seen, 40)
        assert len(set(row[:chosen]) & set(range(seen))) == chosen
        assert row[chosen:] == [-1] * (40 - chosen)
    assert indices[1][:10] == expected[1][:10]
    assert set(indices[1][10:30]) == set(range(200, 220))  # -inf is before NaN
    assert indices[5][:12] == expected[5][:12]
    assert indices[7] == expected[7]


@pytest.mark.parametrize(("layout", "in_order"), [("TND", True), ("BNSD", False)])
def test_lightning_indexer_with_ragged_queries(layout, in_order):
    requests = random_requests([700, 0, 2, 90], [3, 1, 4, 0], 32, 64)
    for request in requests:
        request.weights, request.key_scale = request.weights * 1e9, request.key_scale.half()
    given = stored(requests, layout, 1024, spare=2, index_dtype=torch.int64)
    indices = npu_ops.lightning_indexer(**given, top_k=7, sorted=in_order, backend="pypto")
    assert_selects_as_oracle(indices, requests, layout, sorted=in_order, rtol=2e-3)
    assert in_order or (indices.masked_fill(indices < 0, 999).diff() >= 0).all()


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("BSND", {"rounding": "ascend", "top_k": 2048}),
        ("TND", {"causal": False, "sorted": False, "top_k": 20}),
    ],
)
def test_key_ranges_and_scores_with_float32_scales(layout, options):
    """Tiles hold 8192 keys, and segments 65536."""
    ranges = [
        [[0, 10**12], [8191, 8193], [8192, 66000], [65530, 65540], [66490, 66500]],
        [[40, 90], [7, 7], [95, 3]],
        [[0, 5]],
        [[100, 200], [0, 2]],
    ]
    requests = random_requests([66500, 90, 0, 50], [5, 3, 1, 2], 16, 32)
    for request, own in zip(requests, ranges, strict=True):
        request.ranges = torch.tensor(own)
        request.key_scale *= 1e-10  # which float16 cannot hold
    requests[1].weights[0] *= 1e-3 if "rounding" in options else 1e9
    requests[1].key_scale[50:] = torch.nan
    requests[3].key_scale[1] = -torch.inf
    requests[3].weights = requests[3].weights.abs()
    given = stored(requests, layout, 1024, spare=1, index_dtype=torch.int64)
    results = npu_ops.lightning_indexer(**given, **options, return_scores=True, backend="pypto")

    rtol = 1e-5 if "rounding" in options else 2e-3
    indices = by_request(results[0], requests, layout, -1)
    scores = by_request(results[1], requests, layout, -torch.inf)
    for request, chosen, kept in zip(requests, indices, scores, strict=True):
        rules = options.get("causal", True), options.get("rounding", "fp32")
        expected = torch.from_numpy(oracle.scores(request, *rules))
        padded = torch.nn.functional.pad(expected, (0, 1), value=-torch.inf)
        at_chosen = padded.take_along_dim(chosen.long() % padded.shape[1], 1)
        testing.assert_scores_close(kept, at_chosen, rtol=rtol)
        if request is not requests[3]:  # to that function, -inf is a key that is not seen
            in_order = options.get("sorted", True)
            testing.assert_valid_selection(chosen, expected, sorted=in_order, rtol=rtol)
    assert indices[3][:, :3].tolist() == [[-1, -1, -1], [0, 1, -1]]


def test_lengths_and_pages_out_of_range(monkeypatch):
    given = decode_arguments(*decode_problem([64, 64], 1, **SMALL_SHAPE))
    given["block_table"][0] = torch.tensor([-7, 10**9, 0])
    given["act_seq_key"][:] = torch.tensor([2**31 - 1, -5])
    with pytest.raises(ParametersInvalid, match="act_seq_key"):
        npu_ops.lightning_indexer_decode(**given, **SMALL, backend="pypto")
    # A device does not check them, so the kernel must stay inside its tensors.
    monkeypatch.setitem(BACKENDS, "pypto", BACKENDS["pypto"]._replace(checks_values=True))
    indices = npu_ops.lightning_indexer_decode(**given, **SMALL, backend="pypto")
    assert 0 <= indices[0].min() <= indices[0].max() < 96
    assert (indices[1] == -1).all()


def test_nothing_to_select_needs_no_kernel():
    given = testing.decode_inputs(testing.indexer_inputs([0, 0], layout="TND"))
    assert (npu_ops.lightning_indexer_decode(**given, backend="pypto") == -1).all()


@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ({"heads": 8}, {}, "heads: expected a multiple of 16 up to 128, got 8"),
        ({"head_dim": 48}, {}, "channels a head: .*got 48"),
        ({"page_size": 8}, {}, "keys a page: .*got 8"),
        ({"page_size": None}, {}, "only paged int8"),
        ({}, {"top_k": 2049}, "selected keys: expected 1 to 2048"),
        ({}, {"compress_ratio": 4}, "it does not implement compress_ratio"),
    ],
)
def test_what_the_kernel_does_not_take(shape, change, reason):
    with pytest.raises(BackendUnavailable, match=f"pypto back end cannot run .*{reason}"):
        npu_ops.lightning_indexer(**testing.indexer_inputs([9], **shape) | change, backend="pypto")


def test_the_interpreter_is_never_chosen_by_itself():
    assert npu_ops.describe_backend("lightning_indexer_decode", "cpu").startswith("cpu (")
    assert npu_ops.describe_backend("lightning_indexer_decode", "npu").startswith("pypto (")


def test_the_costed_kernel_is_right_and_its_tasks_wait_for_each_other(monkeypatch, capsys):
    costs, real = [], simulator._run

    def recorded(action, *arguments):
        result = real(action, *arguments)
        if action == "cost":
            costs.append([simulator.Task(*task) for task in result[1]])
        return result

    monkeypatch.setattr(simulator, "_run", recorded)
    monkeypatch.setattr(modelled, "DECODES", modelled.DECODES[:1])
    assert main(["bench", "lightning_indexer_decode", "--backend", "pypto", "--json"]) == 0
    [result], [tasks] = json.loads(capsys.readouterr().out)["results"], costs
    assert (result["work"], result["where"]) == ("4 x 2 tokens x 65536 keys", "cost model")
    [cycles] = result["figures"]
    assert cycles["value"] <= cycles["aim"]  # a model's count does not depend on this machine

    # The interpreter runs tasks in order, so it cannot see one that a device would start early.
    last = max(tasks, key=lambda task: task.end)
    assert [task.loop for task in tasks if not task.awaited] == [last.loop] * 8
    assert last.end <= cycles["value"]
