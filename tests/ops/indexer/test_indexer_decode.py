import enum
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from npu_ops import LightningIndexerConfigs, ParametersInvalid, dispatch, lightning_indexer_decode
from npu_ops.ops.indexer.calls import Tiling
from npu_ops.testing import assert_valid_selection, decode_inputs

from support.inputs.indexer import random_requests, stored
from support.oracles import indexer as oracle

ReLuType = enum.Enum("ReLuType", ["NO_RELU", "RELU"])


def problem(key_lens=(20, 9), tokens=2, heads=4, width=32, page_size=8):
    requests = random_requests(key_lens, [tokens] * len(key_lens), heads, width, factors=torch.half)
    return requests, decode_inputs(stored(requests, "TND", page_size))


@pytest.mark.parametrize(
    ("key_lens", "tokens", "heads", "width"),
    [
        ([3000, 1, 0, 129], 1, 64, 128),
        ([2100, 2], 3, 32, 128),
        ([50], 9, 5, 20),
        ([140_000], 1, 2, 8),
    ],
)
def test_matches_the_oracle_with_ascend_rounding(backend, key_lens, tokens, heads, width):
    requests, arguments = problem(key_lens, tokens, heads, width, page_size=128)
    indices = lightning_indexer_decode(*arguments.values())
    assert indices.shape == (len(key_lens) * tokens, 1, 2048)
    assert indices.dtype == torch.int32
    for request, rows in zip(requests, indices[:, 0].split(tokens), strict=True):
        scores = oracle.scores(request, rounding="ascend")
        if backend in ("reference", "triton"):
            assert_valid_selection(rows, torch.from_numpy(scores), rtol=1e-6)
        else:
            seen = oracle.visible(request).sum(1)
            expected = [oracle.top(row[:n], 2048) for row, n in zip(scores, seen, strict=True)]
            assert rows.tolist() == expected


def test_writes_topk_res_in_place_with_positional_arguments(backend):
    _, arguments = problem()
    out = torch.zeros(4, 1, 6, dtype=torch.int32)
    result = lightning_indexer_decode(
        *arguments.values(), out, [8, 1], LightningIndexerConfigs(), 6
    )
    assert result is out
    assert torch.equal(out, lightning_indexer_decode(**arguments, selected_count=6))


def test_strided_queries_and_int64_lengths(backend):
    _, arguments = problem()
    expected = lightning_indexer_decode(**arguments)
    for name in ("idx_query", "idx_query_scale", "idx_weight"):
        arguments[name] = arguments[name].transpose(0, 1).contiguous().transpose(0, 1)
    arguments |= {"act_seq_key": [20, 9], "block_table": arguments["block_table"].long()}
    assert torch.equal(lightning_indexer_decode(**arguments), expected)


def test_an_empty_batch(backend):
    _, arguments = problem()
    emptied = {name: x if name.startswith("idx_key") else x[:0] for name, x in arguments.items()}
    assert lightning_indexer_decode(**emptied).shape == (0, 1, 2048)


@pytest.mark.parametrize(
    "configs",
    [
        LightningIndexerConfigs(s1_tile=1, topk_tile=2048, c1_tile=[16] * 6),
        LightningIndexerConfigs(extend_param=None),
        LightningIndexerConfigs(extend_param={"scale": 1 / 2048, "relu_type": ReLuType.RELU}),
        SimpleNamespace(**asdict(LightningIndexerConfigs())),
    ],
)
def test_tiling_never_changes_the_result(backend, configs):
    _, arguments = problem()
    tiled = lightning_indexer_decode(**arguments, unroll_list=[32, 4, 1], configs=configs)
    assert torch.equal(tiled, lightning_indexer_decode(**arguments))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_tiling_reaches_the_back_end(monkeypatch, compiled):
    tilings, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *call: tilings.append(call[1].tiling) or run(*call))
    _, arguments = problem()
    configs = LightningIndexerConfigs(
        s1_tile=3, topk_tile=64, c2_tile=[1, 2, 3, 4, 5, 6], cube_l1_reuse_setting={-1: 2, 4: 8}
    )

    def decode(unroll_list):
        return lightning_indexer_decode(
            **arguments, unroll_list=unroll_list, configs=configs, backend="reference"
        )

    (torch.compile(decode, fullgraph=True, backend="aot_eager") if compiled else decode)([5, 2])
    changed = {"c2_tile": (1, 2, 3, 4, 5, 6), "cube_l1_reuse_setting": ((-1, 2), (4, 8))}
    assert tilings == [Tiling((5, 2), 3, 64, **changed)]


def test_a_repeated_call_with_a_tiling_sees_new_values(backend):
    _, arguments = problem()
    tiling = {"unroll_list": [4, 1], "configs": LightningIndexerConfigs()}
    for lengths in ([20, 9], [20, 9], [3, 8]):
        arguments["act_seq_key"] = torch.tensor(lengths)
        chosen = (lightning_indexer_decode(**arguments, **tiling) >= 0).sum((1, 2))
        assert chosen[1::2].tolist() == lengths


def extend(**param):
    return {"configs": LightningIndexerConfigs(extend_param=param)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (extend(scale=1.0, relu_type=ReLuType.RELU), "configs.extend_param.*1.0"),
        (extend(scale=1 / 2048, relu_type=ReLuType.NO_RELU), "configs.extend_param.*NO_RELU"),
        (extend(scale=1 / 2048), "configs.extend_param"),
        ({"configs": {"s1_tile": 2}}, "configs: .*got dict"),
        ({"configs": LightningIndexerConfigs(s1_tile=0)}, "configs.s1_tile: .*got 0"),
        ({"configs": LightningIndexerConfigs(c2_tile=[64])}, r"configs.c2_tile: .*got \[64\]"),
        (
            {"configs": LightningIndexerConfigs(vec_nbuffer_setting={-2: 1})},
            r"configs.vec_nbuffer_setting: .*got \{-2: 1}",
        ),
        (
            {"configs": LightningIndexerConfigs(cube_l1_reuse_setting=4)},
            "l1_reuse_setting: .*got 4",
        ),
        ({"unroll_list": [4, -1]}, r"unroll_list: .*got \[4, -1\]"),
        ({"idx_query": torch.zeros(4, 4, 32)}, "idx_query: expected dtype torch.int8"),
        ({"idx_weight": torch.zeros(4, 4)}, "idx_weight: expected dtype torch.float16"),
        ({"idx_query_scale": torch.zeros(4, 5).half()}, r"idx_query_scale: .*got \[4, 5\]"),
        ({"idx_key_cache": torch.zeros(5, 8, 32).char()}, "idx_key_cache: expected 4 dim"),
        ({"idx_key_scale": torch.zeros(5, 8).half()}, r"idx_key_scale: .*\[5, 8, 1\]"),
        ({"act_seq_key": None}, "act_seq_key: expected a tensor"),
        ({"act_seq_key": [20, -2]}, r"act_seq_key\[1\]: .*got -2"),
        ({"act_seq_key": [25, 9]}, r"act_seq_key\[0\]: .*0 to 24, got 25"),
        ({"act_seq_key": [1] * 3, "block_table": [[0]] * 3}, "3 requests, got 4 tokens"),
        ({"block_table": [[0, 1, 2], [3, 5, 0]]}, r"block_table\[1, 1\]: .*got 5"),
        ({"selected_count": 7}, r"topk_res: expected shape \[4, 1, 7\], got \[4, 1, 6\]"),
        ({"selected_count": -6}, "selected_count: .*got -6"),
    ],
)
def test_bad_arguments_leave_topk_res_untouched(backend, change, message):
    out = torch.full((4, 1, 6), 77, dtype=torch.int32)
    with pytest.raises(ParametersInvalid, match=message):
        lightning_indexer_decode(**problem()[1] | {"selected_count": 6} | change, topk_res=out)
    assert (out == 77).all()
