"""One indexed attention layer of transformers' DeepSeek-V4, patched and in plain PyTorch."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.bench import plain_v4_layer, stages
from npu_ops.bench.plain_v4_layer import History
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work, best_times, peak_bytes

_CONTEXT, _PROMPT = 131072, 8192  # a step's token is the last of its context, and ends an entry
_CHUNKS = 1024, 4096
_TARGET = 1.5
_NARROW = {"hidden_size": 512, "num_attention_heads": 16, "o_groups": 2}
_STAGES = {
    "projections": ["torch.nn.functional.linear", "torch.bmm"],
    "compressors, prolog and write": [
        f"npu_ops.{name}" for name in ("compress", "indexer_prolog", "write_cache")
    ],
    "indexer": ["npu_ops.lightning_indexer"],
    "attention": ["npu_ops.compressed_attention"],
}


def one_layer(dtype: torch.dtype, **sizes: int) -> Any:
    """V4-Flash's attention, but for `sizes`, with sinks and position biases that are not zero."""
    import transformers

    small = {"vocab_size": 16, "moe_intermediate_size": 16, "n_routed_experts": 6}
    layers = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"]}
    options: dict[str, Any] = small | layers | sizes
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        transformers.DeepseekV4Config(**options), dtype=dtype
    )
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith(("sinks", "position_bias")):
            parameter.normal_()
    return model.eval()


def inputs_at(model: Any, first: int, tokens: int) -> tuple[Tensor, Any, Tensor, None]:
    hidden = torch.randn(1, tokens, model.config.hidden_size, dtype=model.dtype)
    positions = torch.arange(first, first + tokens)[None]
    return hidden, {"compress": model.rotary_emb(hidden, positions, "compress")}, positions, None


def random_history(model: Any, tokens: int) -> History:
    config, dtype = model.config, model.dtype
    width, index_width = config.head_dim, config.index_head_dim
    rows = torch.randn(config.sliding_window + config.index_topk, width, dtype=dtype)
    entries, keys = (
        torch.randn(tokens // 4, width, dtype=dtype),
        torch.randn(tokens // 4, index_width),
    )
    return History(
        rows, entries, torch.randn(8, 4 * width), keys, None, torch.randn(8, 4 * index_width)
    )


def our_step(
    stock: Any, history: History, inputs: Any, index_dtype: torch.dtype | None
) -> Callable[[], Tensor]:
    """The step on a cache that holds all of the history but its last token, and is then cropped."""
    from npu_ops.integrations.transformers import CompressedCache, patch

    model = patch(copy.deepcopy(stock), index_dtype=index_dtype)
    cache, tokens = CompressedCache(model), 4 * len(history.entries) - 1

    def ending_with(last: Tensor) -> Tensor:
        whole = last.new_empty(tokens, *last.shape[1:])  # untouched memory costs nothing
        whole[-len(last) :] = last
        return whole

    ring = history.rows[: stock.config.sliding_window]
    rows = {
        "window": ending_with(ring.roll(-tokens, 0)[:, None]),
        "entries": history.entries[:-1, None],
        "state": ending_with(history.state[:-1]),
        "index_key": history.index_keys[:-1, None].to(stock.dtype),
        "index_state": ending_with(history.index_state[:-1]),
    }
    if index_dtype is not None:
        keys = butterflies(history.index_keys[:-1, None]) * history.index_keys.shape[1] ** -0.5
        if index_dtype == torch.int8:
            rows["index_key"], rows["index_scale"] = npu_ops.npu_dynamic_quant(keys)
        else:
            rows["index_key"], scales = npu_ops.mxfp4_quant(keys)
            rows["index_scale"] = scales.view(torch.uint8)
    cache.pool.append({f"{name}.0": each for name, each in rows.items()})
    module = model.layers[0].self_attn

    def step() -> Tensor:
        out: Tensor = module(*inputs, cache=cache)[0]
        cache.crop(-1)
        return out

    return step


def plain_steps(
    stock: Any, history: History, inputs: Any, with_int8: bool
) -> dict[str, Callable[[], Tensor]]:
    methods = {"float32 keys": (history, torch.float32)}
    if with_int8:
        keys, scales = npu_ops.npu_dynamic_quant(history.index_keys)
        codes = history._replace(index_keys=keys, index_scales=scales)
        methods |= {"int8 keys": (codes, torch.float32), "_int_mm": (codes, torch.int8)}
    hidden, rope, positions, _ = inputs
    module = stock.layers[0].self_attn
    step = partial(plain_v4_layer.step, module, hidden, rope["compress"], int(positions))
    return {
        f"plain PyTorch, {name}, chunks of {chunk}": partial(step, *method, chunk)
        for name, method in methods.items()
        for chunk in _CHUNKS
    }


def _check_agreement(ours: Tensor, theirs: Tensor, index_dtype: torch.dtype | None) -> None:
    """Quantised keys swap a few of the selected entries. An unrelated selection differs by 1."""
    exact = index_dtype is None and ours.dtype == torch.float32
    limit = 1e-4 if exact else 0.3 if index_dtype in (None, torch.int8) else 0.8
    if not (error := float((ours - theirs).float().norm() / theirs.float().norm())) < limit:
        raise RuntimeError(f"the patched layer and its baseline differ by {error:.1e}")


def _decode(
    name: str, stock: Any, index_dtype: torch.dtype | None, seconds: float, target: float | None
) -> Iterator[Result]:
    history, inputs = random_history(stock, _CONTEXT), inputs_at(stock, _CONTEXT - 1, 1)
    ours = our_step(stock, history, inputs, index_dtype)
    baselines = plain_steps(stock, history, inputs, index_dtype is not None)
    for baseline in baselines.values():
        _check_agreement(ours(), baseline(), index_dtype)
    heat = best_times(baselines, seconds=0)
    works: dict[str, Work] = {x: baselines[x] for x in sorted(heat, key=heat.__getitem__)[:2]}
    index = {None: "float", torch.int8: "int8"}.get(index_dtype, "MXFP4")
    work = f"{name} at {_CONTEXT >> 10}K, {index} index"
    yield against_fastest(work, best_times({"ours": ours, **works}, seconds), works, target)
    if index_dtype == torch.int8:
        yield from stages.of_fastest_step(work, ours, seconds, _STAGES)


@torch.no_grad()
def suite(seconds: float) -> Iterator[Result]:
    if importlib.util.find_spec("transformers") is None:
        yield Result("needs the extra `transformers`", [])
        return
    from npu_ops.integrations.transformers import CompressedCache, patch

    stock, name = one_layer(torch.float32, **_NARROW), "a narrow layer's step"
    yield from _decode(name, stock, None, seconds, None)
    yield from _decode(name, stock, torch.float4_e2m1fn_x2, seconds, None)
    yield from _decode(name, stock, torch.int8, seconds, _TARGET)
    flash = one_layer(torch.bfloat16)
    yield from _decode("V4-Flash's step in bfloat16", flash, torch.int8, seconds, None)

    patched = patch(stock, index_dtype=torch.int8)
    inputs, module = inputs_at(stock, 0, _PROMPT), patched.layers[0].self_attn
    extra = peak_bytes(lambda: module(*inputs, cache=CompressedCache(patched)))
    yield Result("a prefill of 8K tokens", [Figure("extra_mib", extra / 2**20, 1024)])
