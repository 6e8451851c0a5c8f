"""DeepSeek-V4's caches and attention inputs, on a GPU if there is one."""

import torch

import npu_ops
from npu_ops._core.samples import copy_to
from npu_ops.ops.kv_cache.write_packed import empty_packed_cache

from support.triton_fixture import HAS_GPU

DEVICE, REFERENCE = "cuda" if HAS_GPU else "cpu", {"backend": "reference"}


def on_device(given):
    return copy_to(given, DEVICE)


def filled(cache, width):
    parts = [cache] if torch.is_tensor(cache) else cache
    slots = torch.arange(parts[0].shape[:2].numel())
    npu_ops.write_packed_cache(cache, slots, torch.randn(len(slots), 1, width), **REFERENCE)
    return cache


def random_cache(format, pages, page_size):
    if format is None:
        return torch.randn(pages, page_size, 1, 512).bfloat16()
    width = 128 if format == "mxfp4_index" else 512
    return filled(empty_packed_cache(format, pages, page_size), width)


def shuffled(requests, pages, first=0):
    return first + torch.randperm(requests * pages).view(requests, pages).int()


def attention_inputs(format, key_lens, tokens, heads, ratio, k):
    """The two caches differ in their page sizes and their strides."""
    requests, longest = len(key_lens), max(key_lens)
    given = {"query": torch.randn(requests, tokens, heads, 512).bfloat16(), "scale": 0.04}
    for name, table, rows, page_size in (
        ("window", "window_table", longest, 64),
        ("compressed", "block_table", longest // ratio, 4),
    ):
        given[table] = shuffled(requests, rows // page_size + 1)
        given[name] = random_cache(format, given[table].numel(), page_size)
    if k is not None:
        given["indices"] = torch.randint(-1, longest // ratio, (requests, tokens, 1, k)).int()
    given |= {"key_lens": torch.tensor(key_lens), "compress_ratio": ratio}
    return on_device(given | {"sinks": torch.randn(heads), "return_lse": True})
