"""The operators of a mixture of experts, against oracles that go row by row."""

import itertools

import torch
from operator_calls import (
    call,
    close,
    close_codes,
    close_dynamic,
    for_each,
    from_bits,
    gated,
    owners,
    runs,
    sample,
)

BF16, OWNERS = torch.bfloat16, owners(torch.tensor([3, 0, 4, 2]))
ROUTING, UNPERMUTE = "npu::npu_moe_init_routing_v2", "npu::npu_moe_token_unpermute"


@for_each("npu::npu_moe_gating_top_k", "_C_ascend::moe_gating_top_k")
def test_gating(name):
    for label, a, _, (weights, ids, every) in runs(name):
        scores = (
            1 / (1 + (-a.x).exp()) if label == "sigmoid" else a.x.exp() / a.x.exp().sum(1, True)
        )
        for token, row in enumerate((scores + a.get("bias", a.get("bias_opt", 0))).tolist()):
            top = 2 if label == "sigmoid" else 1
            merit = [sum(sorted(row[start : start + 32])[-top:]) for start in range(0, 256, 32)]
            allowed = [e for e in range(256) if merit[e // 32] >= sorted(merit)[-3]]
            chosen = sorted(allowed, key=lambda e, row=row: -row[e])[:8]
            assert ids[token].tolist() == chosen
            total = 1 if label == "softmax" else scores[token, chosen].sum()
            close(weights[token], scores[token, chosen] / total * 2.5, torch.float32, 1e-5)
        if a.out_flag:
            close(every, scores, torch.float32, 1e-5)


def test_the_lower_expert_wins_a_tie():
    _, ids, _ = call("npu::npu_moe_gating_top_k", x=torch.zeros(1, 64), k=3, group_count=4)
    assert ids.tolist() == [[0, 1, 2]]


def by_expert(ids, experts):
    return [[pair for pair, e in enumerate(ids.flatten().tolist()) if e == x] for x in experts]


@for_each(ROUTING, "_C_ascend::npu_moe_init_routing_custom")
def test_init_routing(name):
    for label, a, _, (rows, mapping, totals, scales) in runs(name):
        lists = by_expert(a.expert_idx, range(8))
        counts = [len(each) for each in lists]
        assert totals.tolist() == (
            list(itertools.accumulate(counts)) if label == "ends" else counts
        )
        if label == "padded":
            lists, rows = [[*each, None, None][:2] for each in lists], rows.view(16, 64)
        pairs = list(itertools.chain(*lists))
        places = [pairs.index(pair) if pair in pairs else -1 for pair in range(18)]
        assert mapping.tolist() == (pairs if label == "ends" else places)
        expected = torch.stack([a.x[0] * 0 if pair is None else a.x[pair // 3] for pair in pairs])
        if label == "dynamic":
            close_dynamic(rows, scales, expected.double() * a.scale[owners(torch.tensor(counts))])
        elif label == "static":
            close_codes(rows, expected.double() * 30 + 5)
        else:
            assert torch.equal(rows, expected)
        if label == "counts":
            assert scales.tolist() == [a.scale[pair // 3] for pair in pairs]


def test_routing_to_some_of_the_experts():
    x, ids = torch.tensor([[10.0], [20.0], [30.0]]), torch.tensor([[4, 0], [2, 7], [4, 2]]).int()
    given = {"x": x, "expert_idx": ids, "expert_num": 8, "active_expert_range": [2, 5]}
    rows, mapping, totals, _ = call(
        ROUTING, given, expert_tokens_num_flag=True, expert_tokens_num_type=2
    )
    assert rows.nan_to_num(-1).flatten().tolist() == [20, 30, 10, 30, -1, -1]
    assert mapping.tolist() == [2, -1, 0, -1, 3, 1]
    assert totals.tolist() == [[2, 2], [4, 2]] + [[0, 0]] * 6
    assert call(ROUTING, given, row_idx_type=1)[1].tolist() == [2, 5, 0, 4, 3, 1]
    assert call(ROUTING, given, active_num=3)[0].flatten().tolist() == [20, 30, 10]

    # vllm-ascend gives the other ranks' choices a weight of 0, so their NaN rows must not be read.
    given = {"permuted_tokens": rows, "probs": (mapping >= 0).float().view(3, 2)}
    for chip, stray in (("A2", 5), ("A5", -1)):
        places = mapping.where(mapping >= 0, stray)
        assert call(UNPERMUTE, given, chip, sorted_indices=places).tolist() == [[10], [20], [60]]


def test_finalize_routing():
    for label, a, _, y in runs("npu::npu_moe_finalize_routing"):
        rows = [*a.expanded_permuted_rows.double().view(-1, 64), torch.zeros(64)]
        expected = torch.zeros(6, 64).double() if a.skip1 is None else a.skip1.double() + a.skip2
        for t, j in itertools.product(range(6), range(3)):
            row = rows[a.expanded_src_to_dst_row[j * 6 + t if label == "by choice" else t * 3 + j]]
            bias = 0 if a.bias is None else a.bias[a.export_for_source_row[t, j]]
            expected[t] += a.scales[t, j] * (row + bias)
        close(y, expected, BF16)


def test_token_permute():
    for _, a, _, (rows, mapping) in runs("npu::npu_moe_token_permute"):
        pairs, choices = (
            list(itertools.chain(*by_expert(a.indices, range(8)))),
            a.indices[0].numel(),
        )
        assert mapping.tolist() == [pairs.index(pair) for pair in range(len(pairs))]
        assert rows.tolist() == [a.tokens[x // choices].tolist() for x in pairs[: a.num_out_tokens]]


def test_token_unpermute():
    for _, a, _, y in runs(UNPERMUTE):
        rows = torch.nn.functional.one_hot(a.sorted_indices.long()).double()
        if a.probs is not None:
            rows = torch.einsum("tk,tkm->tm", a.probs.double(), rows.view(6, 3, 18))
        close(y, rows @ a.permuted_tokens.double(), BF16)


def test_re_routing():
    for _, a, _, (rows, scales, order, counts) in runs("npu::npu_moe_re_routing"):
        expected = [0, 6, 7, 1, 2, 3, 8, 4, 5, 9, 10, 11]
        assert (order.tolist(), counts.tolist()) == (expected, [3, 4, 5])
        assert torch.equal(rows, a.tokens[expected])
        assert torch.equal(scales, a.per_token_scales[expected])


def row_products(x, weights):
    return torch.einsum("mk,mkn->mn", x.double(), weights.double())


def test_grouped_matmul():
    for label, a, _, ys in runs("npu::npu_grouped_matmul"):
        if label == "ungrouped":
            for y, x, weight in zip(ys, a.x, a.weight, strict=True):
                close(y, x.double() @ weight.double(), BF16)
            continue
        [y], weights = ys, (torch.stack(a.weight) if label == "listed" else a.weight[0])[OWNERS]
        if label == "int8 weights":
            weights = weights + a.antiquant_offset[0][OWNERS, None].double()
            weights = weights * a.antiquant_scale[0][OWNERS, None]
        expected = row_products(a.x[0], weights) + (a.bias[0][OWNERS] if a.bias else 0)
        if a.scale:
            expected *= from_bits(a.scale[0])[OWNERS]
        if label == "to int8":
            close_codes(y, expected)
        elif label == "int32":
            assert torch.equal(y, expected.int())
        else:
            close(y, expected * (a.per_token_scale[0][:, None] if a.per_token_scale else 1), BF16)


def test_grouped_matmul_with_a_list_of_ends():
    for _, a, _, [y] in runs("npu::npu_grouped_matmul.List"):
        close(y, row_products(a.x[0], torch.stack(a.weight)[[0] * 3 + [1] * 4 + [2] * 2]), BF16)


def test_grouped_matmul_with_pairs_leaves_the_last_rows_unwritten():
    given = sample("npu::npu_grouped_matmul", "dynamic")
    [whole] = call("npu::npu_grouped_matmul", given)
    pairs = torch.tensor([[0, 3], [2, 4], [0, 0], [0, 0]])
    [y] = call("npu::npu_grouped_matmul", given, group_list=pairs, group_list_type=2)
    assert torch.equal(y[:7], whole[:7])
    assert y[7:].isnan().all()
    parts = call("npu::npu_grouped_matmul", given, split_item=0)
    assert [x.tolist() for x in parts] == [x.tolist() for x in whole.split([3, 0, 4, 2])]


def test_swiglu():
    for _, a, _, y in runs("npu::npu_swiglu"):
        halves = (a.input[:3], a.input[3:]) if a.dim == 0 else (a.input[:, :64], a.input[:, 64:])
        close(y, gated(*halves), a.input.dtype)


@for_each("npu::npu_dequant_swiglu_quant", "_C_ascend::npu_dequant_swiglu_quant")
def test_dequant_swiglu_quant(name):
    vendors = name.startswith("npu")
    for label, a, _, (codes, scales) in runs(name):
        column = a.weight_scale if a.group_index is None else a.weight_scale[OWNERS]
        x = (a.x.double() + a.get("bias", 0)) * column * a.activation_scale[:, None]
        halves = [x[:, :64], x[:, 64:]][:: 1 if a.get("activate_left", not vendors) else -1]
        options = ()
        if a.swiglu_mode:
            halves = [x[:, ::2], x[:, 1::2]] if vendors else halves
            options = (1.5, 1.7, 0.5) if label == "mode 1" else (7, 1.702, 1) if vendors else ()
        y = gated(*halves, *options)
        if label == "static":
            close_codes(codes, y / a.quant_scale[OWNERS] + a.quant_offset[OWNERS])
        else:
            close_dynamic(codes, scales, y if a.quant_scale is None else y * a.quant_scale[OWNERS])


def test_swiglu_clip_quant():
    for _, a, _, (codes, scales) in runs("custom::npu_swiglu_clip_quant"):
        y = gated(a.x[:, 64:], a.x[:, :64])
        bound = y.abs().amax(1, True) * a.group_alpha[OWNERS, None]
        close_dynamic(codes, scales, y.clamp(-bound, bound))


@for_each(
    "npu::npu_grouped_matmul_swiglu_quant_v2",
    "_C_ascend::grouped_matmul_swiglu_quant_v2",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
)
def test_grouped_matmul_swiglu_quant(name):
    for _, a, _, (codes, scales, *_) in runs(name):
        weight = torch.stack(list(a.weight)).view(4, 128, 256)
        column = torch.stack(list(a.weight_scale)).view(4, 256)
        x = row_products(a.x, weight[OWNERS]) * column[OWNERS] * a.x_scale[:, None]
        close_dynamic(
            codes, scales, gated(x[:, :128], x[:, 128:], a.get("swiglu_limit", torch.inf))
        )


def test_weights_in_spelt_out_tiles():
    name = "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"
    given = sample(name)
    tiles = torch.stack([x.view(4, 8, 16, 32) for x in given["weight"].split(32, 2)], 1)
    assert torch.equal(call(name, given, weight=tiles)[0], call(name, given)[0])
