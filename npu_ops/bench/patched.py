"""One attention layer of transformers' DeepSeek-V3.2: patched, in plain PyTorch, and stock."""

import copy
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.backends.cpu import extension
from npu_ops.bench import plain_layer, stages
from npu_ops.bench.plain_layer import History
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work, best_times, peak_bytes

_CONTEXTS, _PROMPT = (32768, 131072), 8192
_CHUNKS = 1024, 4096
_TRUE_SIZES = {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128}


def one_layer(**sizes: int) -> Any:
    """The true latent and indexer sizes, with a narrow stream and 16 heads."""
    import transformers

    small = {"vocab_size": 16, "hidden_size": 512, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    options: dict[str, Any] = small | heads | sizes
    torch.manual_seed(0)
    return transformers.DeepseekV32Model(transformers.DeepseekV32Config(**options)).eval()


def inputs_at(model: Any, first: int, tokens: int) -> tuple[Tensor, Any, Tensor]:
    hidden = torch.randn(1, tokens, model.config.hidden_size)
    rope = model.rotary_emb(hidden, torch.arange(first, first + tokens)[None])
    return hidden, rope, torch.arange(first + tokens + 1)[None]


def random_history(tokens: int, index_dtype: torch.dtype | None) -> History:
    latents, ropes, keys = (torch.randn(tokens, width) for width in (512, 64, 128))
    if index_dtype is None:
        return History(latents, ropes, keys, None)
    return History(latents, ropes, *npu_ops.npu_dynamic_quant(keys, dst_type=index_dtype))


def _float_keys(history: History) -> Tensor:
    keys, scales = history.index_keys, history.index_scales
    return keys if scales is None else keys * scales[:, None]


def stock_cache(model: Any, history: History) -> Any:
    """All but the history's last token, as in `_latent_cache`."""
    import transformers

    cache, tokens = transformers.DynamicCache(config=model.config), len(history.latents) - 1
    cache.update(history.latents[None, None, :-1], history.ropes[None, None, :-1], 0)
    keys, mask = _float_keys(history)[None, :-1].clone(), torch.arange(tokens + 1)[None]
    cache.update_compressed_states(keys, 0, mask, tokens)
    return cache


def _latent_cache(model: Any, history: History) -> Any:
    from npu_ops.integrations.transformers import LatentCache

    cache, names = LatentCache(model), ("latent.0", "rope.0", "index_key.0", "index_scale.0")
    rows = zip(names, history, strict=True)
    cache.pool.append({name: each[:-1, None] for name, each in rows if each is not None})
    return cache


def _decode(
    stock: Any, tokens: int, index_dtype: torch.dtype | None, seconds: float
) -> Iterator[Result]:
    from npu_ops.integrations.transformers import patch

    patched = patch(copy.deepcopy(stock), index_dtype=index_dtype)
    history, inputs = random_history(tokens + 1, index_dtype), inputs_at(stock, tokens, 1)

    def taken_back(model: Any, cache: Any) -> Work:
        return lambda: (model.layers[0].self_attn(*inputs, cache=cache), cache.crop(-1))

    floats = history._replace(index_keys=_float_keys(history), index_scales=None)
    methods = {"float32 keys": (floats, torch.float32)}
    if index_dtype is not None:
        methods |= {"int8 keys": (history, torch.float32), "_int_mm": (history, torch.int8)}
    step = partial(plain_layer.step, stock.layers[0].self_attn, *inputs[:2])
    baselines: dict[str, Work] = {
        f"plain PyTorch, {name}, chunks of {chunk}": partial(step, *method, chunk)
        for name, method in methods.items()
        for chunk in _CHUNKS
    }
    heat = best_times(baselines, seconds=0)
    works = {name: baselines[name] for name in sorted(heat, key=heat.__getitem__)[:2]}
    ours = taken_back(patched, _latent_cache(patched, history))
    times = best_times({"ours": ours, **works}, seconds)
    work = f"a decode step at {tokens >> 10}K, {'int8' if index_dtype else 'float32'} index"
    target = 1 if tokens < _CONTEXTS[-1] else 1.3
    if tokens == _CONTEXTS[-1] and index_dtype is not None:
        target = 1.6 if extension.isa_name() in ("avx512", "avx2", "scalar") else 2
    yield against_fastest(work, times, works, target)

    if index_dtype is not None and tokens == _CONTEXTS[0]:
        works = {"stock transformers": taken_back(stock, stock_cache(stock, history))}
        yield against_fastest(work, best_times({"ours": ours, **works}, seconds), works)


def _stages(name: str, dtype: torch.dtype, seconds: float, **sizes: int) -> Iterator[Result]:
    from npu_ops.integrations.transformers import patch

    model, tokens = patch(one_layer(**sizes).to(dtype), index_dtype=torch.int8), _CONTEXTS[-1]
    history = random_history(tokens + 1, torch.int8)
    latents, ropes = history.latents.to(dtype), history.ropes.to(dtype)
    cache = _latent_cache(model, history._replace(latents=latents, ropes=ropes))
    hidden, rope, mask = inputs_at(model, tokens, 1)
    inputs = hidden.to(dtype), [each.to(dtype) for each in rope], mask
    module = model.layers[0].self_attn
    yield from stages.of_fastest_step(
        f"{name} at {tokens >> 10}K",
        lambda: (module(*inputs, cache=cache), cache.crop(-1)),
        seconds,
    )


def _overlaps() -> Iterator[Result]:
    from npu_ops.integrations.transformers import attention, families

    model, family = one_layer(index_topk=256), families.Family(False, shares_top_k=True)
    module, inputs = model.layers[0].self_attn, inputs_at(model, 0, 2048)
    exact, *quantised = (
        attention.forward(module, family, dtype, *inputs)[2][0, 1024:].long()
        for dtype in (None, torch.int8, torch.float8_e4m3fn)
    )
    kept = torch.zeros(1024, 2048).scatter(1, exact, 1.0)
    for name, chosen in zip(("int8", "fp8"), quantised, strict=True):
        figure = Figure("overlap", float(kept.gather(1, chosen).mean()))
        yield Result(f"256 of 1K to 2K tokens, {name} index against float32", [figure])


@torch.no_grad()
def suite(seconds: float) -> Iterator[Result]:
    if importlib.util.find_spec("transformers") is None:
        yield Result("needs the extra `transformers`", [])
        return
    from npu_ops.integrations.transformers import LatentCache, patch

    stock = one_layer()
    for tokens in _CONTEXTS:
        for index_dtype in (None, torch.int8):
            yield from _decode(stock, tokens, index_dtype, seconds)
    yield from _stages("this layer", torch.float32, seconds)
    yield from _stages("V3.2's size in bfloat16", torch.bfloat16, seconds, **_TRUE_SIZES)
    patched = patch(stock, index_dtype=torch.int8)
    inputs, module = inputs_at(stock, 0, _PROMPT), patched.layers[0].self_attn
    extra = peak_bytes(lambda: module(*inputs, cache=LatentCache(patched)))
    yield Result("a prefill of 8K tokens", [Figure("extra_mib", extra / 2**20, 1024)])
    yield from _overlaps()
