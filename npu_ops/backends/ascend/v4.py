"""Which projects bind DeepSeek-V4's operators, and what those take on each chip.

torch_npu has none of them. vllm-ascend 0.23.0 builds its own, whose limits are in the tiling under
its csrc/attention. cann-recipes-infer binds CANN's, whose limits are in its ops/ascendc/docs.
"""

from collections.abc import Mapping

import torch

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.ascend.chips import HALVES, Chip, Dtypes, Heads

VLLM, RECIPES = "_C_ascend", "custom"
COMPRESSOR, INDEXER = "compressor", "npu_quant_lightning_indexer"
ATTENTION, QUANTISED_ATTENTION = "npu_sparse_attn_sharedkv", "npu_kv_quant_sparse_attn_sharedkv"
WINDOW, WIDTH, ROPE, TILE, PACKED_BYTES, INDEX_HEADS = 128, 512, 64, 64, 640, 64
BAND, CAUSAL, PAIRS = 4, 3, 2  # the only ori_mask_mode and cmp_mask_mode, and a rotary_mode
LEAST_HIDDEN = 1024

# By namespace and operator, the chips that have it.
CHIPS: Mapping[tuple[str, str], tuple[str, ...]] = {
    (VLLM, COMPRESSOR): ("A2", "A3", "A5"),
    (VLLM, INDEXER): ("A2", "A3", "A5"),
    (VLLM, ATTENTION): ("A2", "A3"),
    (VLLM, QUANTISED_ATTENTION): ("A5",),
    (RECIPES, COMPRESSOR): ("A3", "A5"),
    (RECIPES, INDEXER): ("A3", "A5"),
    (RECIPES, ATTENTION): ("A3",),
    (RECIPES, QUANTISED_ATTENTION): ("A5",),
}
_COMPRESSORS = ((512, 4, 2), (128, 4, 2), (512, 128, 1))
_HIDDEN = Sizes(10240, step=512)


def name_in(namespace: str, operator: str) -> str:
    renamed = (namespace, operator) == (VLLM, INDEXER)
    return "npu_vllm_quant_lightning_indexer" if renamed else operator


def compressor_gain(chip: Chip, namespace: str, x: torch.dtype) -> torch.dtype:
    return x if namespace == VLLM and chip.name != "A5" else torch.float32


def unsupported_compressor(
    chip: Chip, x: torch.dtype, hidden: int, width: int, ratio: int, series: int, rope: int
) -> str | None:
    narrow = f"x's channels: expected at least {LEAST_HIDDEN}, got {hidden}"
    return chip.first_limit(
        unsupported("x", x, HALVES),
        unsupported("(channels, cmp_ratio, coff)", (width, ratio, series), _COMPRESSORS),
        unsupported("x's channels", hidden, _HIDDEN),
        narrow if hidden < LEAST_HIDDEN else None,
        unsupported("rope_head_dim", rope, (ROPE,)),
    )


def indexer_dtypes(chip: Chip) -> tuple[torch.dtype, torch.dtype]:
    """That of the query and keys, and that of the weights and both scales."""
    on_a5 = chip.name == "A5"
    return (torch.float8_e4m3fn, torch.float32) if on_a5 else (torch.int8, torch.float16)


def unsupported_indexer(
    chip: Chip, dtype: torch.dtype, heads: int, width: int, page_size: int, k: int, ratio: int
) -> str | None:
    ratios = (1, 4, 128) if chip.name == "A5" else (1, 2, 4, 8, 16, 32, 64, 128)
    own = chip.first_limit(
        unsupported("query", dtype, indexer_dtypes(chip)[:1]),
        unsupported("query's heads", heads, (INDEX_HEADS,)),
        unsupported("cmp_ratio", ratio, ratios),
    )
    return first_reason(own, chip.unsupported_indexer(dtype, heads, width, page_size, k))


def attention_heads(chip: Chip, namespace: str) -> Heads:
    if chip.name == "A5":
        return (64, 128)
    return Sizes(128, step=4) if namespace == VLLM else (64,)


def unsupported_attention(
    chip: Chip,
    namespace: str,
    dtype: torch.dtype,
    heads: int,
    width: int,
    window: int,
    ratio: int | None,
    k: int | None,
) -> str | None:
    """`ratio` is None with no compressed cache, and `k` with no indices."""
    dtypes: Dtypes = (torch.bfloat16,) if chip.name == "A5" else HALVES
    counts = (512,) if namespace == RECIPES and chip.name != "A5" else (512, 1024)
    return chip.first_limit(
        unsupported("q", dtype, dtypes),
        unsupported("q's heads", heads, attention_heads(chip, namespace)),
        unsupported("q's channels", width, (WIDTH,)),
        unsupported("ori_win_left", window - 1, (WINDOW - 1,)),
        None if ratio is None else unsupported("cmp_ratio", ratio, (4, 128)),
        None if k is None else unsupported("cmp_sparse_indices' entries", k, counts),
    )
