"""One attention layer of transformers' DeepSeek-V3.2: patched, stock, and by a plain gather."""

import copy
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_ops.bench.results import Figure, Result
from npu_ops.bench.timing import Work, best_times, peak_bytes

_CONTEXT, _PROMPT = 32768, 8192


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


def gather_step(module: Any, hidden: Tensor, rope: Any, mask: Tensor, cache: Any) -> Tensor:
    """The stock indexer and cache, then absorbed MLA on the selected latents."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

    nope, latent = module.qk_nope_head_dim, module.kv_lora_rank
    compressed_query = module.q_a_layernorm(module.q_a_proj(hidden))
    query = module.q_b_proj(compressed_query).view(1, module.num_heads, 1, -1)
    new = module.kv_a_proj_with_mqa(hidden)[None]
    turned = stock.apply_rotary_pos_emb_interleave(query[..., nope:], new[..., latent:], *rope)
    cached = cache.update(module.kv_a_layernorm(new[..., :latent]), turned[1], 0)
    chosen = module.indexer(hidden, compressed_query, rope, mask, cache=cache).flatten()
    latents, ropes = (each[0, 0].index_select(0, chosen) for each in cached)
    up = module.kv_b_proj.weight.view(module.num_heads, -1, latent)
    absorbed = (query[0, ..., :nope] @ up[:, :nope])[:, 0]
    weights = ((absorbed @ latents.T + turned[0][0, :, 0] @ ropes.T) * module.scaling).softmax(-1)
    out: Tensor = module.o_proj(((weights @ latents)[:, None] @ up[:, nope:].mT).view(1, 1, -1))
    return out


def _stock_cache(model: Any, tokens: int) -> Any:
    import transformers

    config, cache = model.config, transformers.DynamicCache(config=model.config)
    widths = config.kv_lora_rank, config.qk_rope_head_dim
    cache.update(torch.randn(1, 1, tokens, widths[0]), torch.randn(1, 1, tokens, widths[1]), 0)
    keys, mask = torch.randn(1, tokens, config.index_head_dim), torch.arange(tokens + 1)[None]
    cache.update_compressed_states(keys, 0, mask, tokens)
    return cache


def _decode(stock: Any, patched: Any, seconds: float) -> Iterator[Result]:
    from npu_ops.integrations.transformers import LatentCache

    ours, theirs = LatentCache(patched), _stock_cache(stock, _CONTEXT)
    ours.pool.append(
        {
            "latent.0": torch.randn(_CONTEXT, 1, 512),
            "rope.0": torch.randn(_CONTEXT, 1, 64),
            "index_key.0": torch.randint(-127, 128, (_CONTEXT, 1, 128), dtype=torch.int8),
            "index_scale.0": torch.rand(_CONTEXT, 1),
        }
    )
    inputs, module = inputs_at(stock, _CONTEXT, 1), stock.layers[0].self_attn

    def taken_back(step: Any, cache: Any) -> Work:
        return lambda: (step(*inputs, cache=cache), cache.crop(-1))

    works = {
        "ours": taken_back(patched.layers[0].self_attn, ours),
        "stock": taken_back(module, theirs),
        "plain gather": taken_back(partial(gather_step, module), theirs),
    }
    times = best_times(works, seconds)
    for peer, target in (("stock", 100), ("plain gather", 4)):
        figure = Figure("speedup", times[peer] / times["ours"], target)
        yield Result("a decode step at 32K, int8 index", [figure], times["ours"], peer, times[peer])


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
        yield Result(f"256 of 1K to 2K tokens, {name} index beside float32", [figure])


@torch.no_grad()
def suite(seconds: float) -> Iterator[Result]:
    if importlib.util.find_spec("transformers") is None:
        yield Result("needs the extra `transformers`", [])
        return
    from npu_ops.integrations.transformers import LatentCache, patch

    stock = one_layer()
    patched = patch(copy.deepcopy(stock), index_dtype=torch.int8)
    yield from _decode(stock, patched, seconds)
    inputs, module = inputs_at(stock, 0, _PROMPT), patched.layers[0].self_attn
    extra = peak_bytes(lambda: module(*inputs, cache=LatentCache(patched)))
    yield Result("a prefill of 8K tokens", [Figure("extra_mib", extra / 2**20, 1024)])
    yield from _overlaps()
