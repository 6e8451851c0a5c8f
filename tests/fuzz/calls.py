"""A small valid call of each op that reaches a C++ entry point, as (function, keywords)."""

import torch

import npu_ops

from support.inputs import attention as sparse_problems
from support.inputs import indexer as problems

FLOATS, CODES = sparse_problems.FLOATS, [torch.int8, torch.float8_e4m3fn]
SIZES = [1, 2, 3, 16, 17, 64, 130]


def _floats(pick, *shape):
    return torch.randn(shape).to(pick.choice(FLOATS))


def _lengths(pick, most):
    return [pick.randint(0, most) for _ in range(2)]


def indexer(pick):
    dtype, rounding = pick.choice(problems.KINDS)
    sizes = _lengths(pick, 150), _lengths(pick, 3), pick.choice(SIZES[:5]), pick.choice(SIZES)
    requests = problems.random_requests(*sizes, dtype, seed=pick.getrandbits(32))
    if pick.random() < 0.3:
        for each in requests:
            each.ranges = torch.randint(0, 99, (len(each.query), 2))
    given = problems.stored(requests, pick.choice(problems.LAYOUTS), pick.choice([None, 1, 16]))
    given |= {"rounding": rounding, "causal": True}
    if pick.random() < 0.3:
        return npu_ops.lightning_indexer_scores, given
    return npu_ops.lightning_indexer, given | {"top_k": 9, "sorted": True, "return_scores": False}


def topk(pick):
    scores = _floats(pick, 2, pick.choice([*SIZES, 9000]))
    lengths = torch.tensor(_lengths(pick, scores.shape[1]))
    return npu_ops.topk, {"scores": scores, "k": 20, "lengths": lengths, "sorted": True}


def quantise(pick):
    x, code = _floats(pick, 2, pick.choice(SIZES), pick.choice(SIZES)), pick.choice([*CODES, 23])
    blocks = {"row_block_size": pick.choice(SIZES), "col_block_size": pick.choice(SIZES)}
    codes, scales = npu_ops.npu_dynamic_block_quant(x, dst_type=code, **blocks, backend="reference")
    groups = {"smooth_scales": x[:, 0], "group_index": torch.tensor([1, 2 * x.shape[1]])}
    counts = {"recv_expert_count": torch.tensor(_lengths(pick, 9)), "use_ue8m0": False}
    out = npu_ops.per_token_quant(x[0], 16, backend="reference")
    return pick.choice(
        [
            (
                npu_ops.npu_dynamic_block_quant,
                {"x": x, "dst_type": code, "min_scale": 0.0} | blocks,
            ),
            (npu_ops.npu_dynamic_quant, {"input": x, "dst_type": code} | groups),
            (npu_ops.npu_dynamic_quant, {"input": x, "quant_mode": "pertensor"}),
            (npu_ops.fa_block_quant_preprocess, {"input_tensor": x[None], "block_size": 16}),
            (npu_ops.per_token_quant, {"x": x[0], "block_size": 16, "out": out}),
            (npu_ops.per_token_quant_padding, {"x": x[0], "block_size": 16}),
            (npu_ops.masked_per_token_quant, {"x": x, "block_size": 16} | counts),
            (npu_ops.block_dequant, {"y": codes, "scale": scales} | blocks),
        ]
    )


def decoder(pick):
    q_lens = torch.tensor(_lengths(pick, 9))
    lens = {"q_lens": q_lens, "kv_lens": q_lens + pick.randint(0, 40)}
    kind = pick.choice(
        ["padding", "causal", "sliding_window", "bidirectional", "bidirectional_glm"]
    )
    mask = {"mask_type": kind, "max_q_len": 9, "dtype": pick.choice([torch.bool, torch.half])}
    mask |= {"window": 3} if kind == "sliding_window" else {}
    mask |= {"q_lens": q_lens} if kind.startswith("bi") else lens | {"max_kv_len": 50}
    sizes = {
        "max_q_len": 9,
        "max_encoder_len": 50,
        "batch_size": 2,
        "num_tokens": int(q_lens.sum()),
    }
    rotary = {"dim": 8, "base": 1e4, "scaling": "dynamic", "scale": 2.0, "max_positions": 16}
    return pick.choice(
        [
            (npu_ops.build_attention_mask, mask),
            (npu_ops.build_decoder_info, lens | sizes | {"mask": npu_ops.MaskConfig()}),
            (npu_ops.rotary_inv_freq, {"kv_lens": lens["kv_lens"]} | rotary),
        ]
    )


def _cached_attention(*, width, mode, page_size, key, value, query, backend, **options):
    cache = npu_ops.KVCache(2, width, key_mode=mode, value_mode=mode, page_size=page_size)
    cache.append(key, value, backend=backend)
    return cache.attend(query, **options, backend=backend), cache.read(backend=backend)


def kv_cache(pick):
    width, tokens = pick.choice(SIZES), pick.choice(SIZES)
    key, value = _floats(pick, 2, tokens, 2, width)
    given = {"width": width, "mode": pick.choice(["none", "int8", "tq3", "tq4"]), "page_size": 16}
    given |= {"key": key, "value": value, "query": _floats(pick, pick.choice([1, 9]), 4, width)}
    return _cached_attention, given | {"scale": 0.1, "causal": True}


def attention(pick):
    shape = {
        "heads": pick.choice([2, 18]),
        "kv_heads": pick.choice([1, 2]),
        "k": pick.choice(SIZES),
    }
    shape |= {"width": 2 * pick.choice(SIZES), "groups": 2, "rope": pick.choice([0, 5, 32])}
    shape |= {"value_width": pick.choice([None, 6]), "dtype": pick.choice(FLOATS)}
    shape["cache_dtype"] = pick.choice([None, *CODES])
    requests = [sparse_problems.random_request(n, 2, **shape) for n in _lengths(pick, 70)]
    given = sparse_problems.stored(
        requests, pick.choice(problems.LAYOUTS), pick.choice([None, 16, 16])
    )
    if "block_table" in given and pick.random() < 0.3:
        names = "indices", "block_table", "query_lens", "layout"
        return npu_ops.positions_to_slots, {x: given[x] for x in names} | {"page_size": 16}
    return npu_ops.sparse_attention, given | {
        "scale": 0.1,
        "sinks": torch.randn(shape["heads"]),
        "return_lse": True,
    }


def writers(pick):
    width, slots = pick.choice([2, 16, 128]), torch.tensor([5, -1, 0])
    rows, scales = _floats(pick, 3, 1, width), torch.zeros(2, 3, 1)
    codes = torch.zeros(2, 3, 1, width).to(pick.choice(CODES))
    prolog = {"query": _floats(pick, 3, 5, width), "key": rows, "weights": _floats(pick, 3, 5)}
    prolog |= dict(
        zip(("cos", "sin"), _floats(pick, 2, 3, pick.randint(0, width // 2)), strict=True)
    )
    prolog |= dict(zip(("norm_weight", "norm_bias"), _floats(pick, 2, width), strict=True))
    prolog |= {"key_cache": codes, "key_scale_cache": scales, "slots": slots, "eps": 1e-6}
    prolog |= {name: pick.random() < 0.5 for name in ("interleaved", "rope_last", "hadamard")}
    written = {"slots": slots, "rows": rows}
    return pick.choice(
        [
            (npu_ops.write_cache, written | {"cache": codes.to(rows.dtype)}),
            (npu_ops.write_quantised_cache, written | {"cache": codes, "scale_cache": scales}),
            (npu_ops.indexer_prolog, prolog),
        ]
    )


FAMILIES = [indexer, topk, quantise, decoder, kv_cache, attention, writers]
