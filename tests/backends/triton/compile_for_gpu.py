"""Has Triton compile each launch for a GPU that is not there, in place of running it.

It prints how many kernels there are after each of several lengths, and then after other forms.
"""

import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import npu_ops
from npu_ops import testing
from npu_ops.backends import BACKENDS
from npu_ops.backends.triton import runtime

from support.inputs.attention import FP8, mla_request, packed, random_request, stored

SHARED_BYTES = 227 << 10
compiled = {}  # by the hash of each kernel's binary


def install(capability=90):
    def run(self, *arguments, grid, warmup, **options):
        kernel = real_run(self, *arguments, grid=grid, warmup=True, **options)
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        compiled[kernel.hash] = kernel

    runtime.gpu_of = lambda device: runtime.Gpu(132, SHARED_BYTES, capability == 90)
    real_run, triton.JITFunction.run = triton.JITFunction.run, run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    BACKENDS["triton"] = BACKENDS["triton"]._replace(
        launch_cache=None, unusable=lambda: None, simulator=lambda: "compiler"
    )


def launch_all(keys, tokens):
    for dtype, page_size in ((torch.int8, 128), (FP8, None), (torch.bfloat16, 64)):
        given = testing.indexer_inputs([keys, 3], tokens, dtype=dtype, page_size=page_size)
        npu_ops.lightning_indexer(**given, sorted=page_size != 64)
    npu_ops.topk(torch.ones(tokens, keys), 2048)
    x = torch.ones(keys + 1, 256).bfloat16()
    npu_ops.per_token_quant_padding(x)
    npu_ops.block_dequant(
        *npu_ops.npu_dynamic_block_quant(x, row_block_size=128), row_block_size=128
    )
    given = stored([mla_request(keys, 4 + tokens, heads=16, cache_dtype=FP8)], "TND", 64)
    given, slots = packed(given, "flashmla"), torch.zeros(tokens, dtype=torch.int64)
    npu_ops.sparse_attention(**given, scale=0.1)
    npu_ops.sparse_attention(**stored([random_request(keys, tokens, k=200)]), scale=0.1)
    npu_ops.write_cache(given["key_rope"], slots, torch.ones(tokens, 1, 64).bfloat16())
    npu_ops.write_quantised_cache(
        given["key"], given["key_scale"], slots, torch.ones(tokens, 1, 512)
    )
    npu_ops.positions_to_slots(
        given["indices"], given["block_table"], 64, query_lens=given["query_lens"], layout="TND"
    )
    inputs = [torch.ones(tokens, *shape) for shape in ((64, 128), (128,), (64,), (32,), (32,))]
    caches = torch.zeros(keys, 2, 1, 128).char(), torch.zeros(keys, 2, 1)
    npu_ops.indexer_prolog(*inputs, *torch.ones(2, 128), *caches, slots)


if __name__ == "__main__":
    install()
    os.environ["NPU_OPS_BACKEND"] = "triton"
    for lengths in ((300, 17), (257, 16), (384, 17)):
        launch_all(*lengths)
        print(len(compiled))
    for keys in (1 << 17, 1 << 18):  # Hopper's kernel, and the portable one
        npu_ops.topk(torch.ones(1, keys), 2048)
    given = stored([mla_request(9, 1, heads=16)], "TND", 64)
    npu_ops.sparse_attention(**given, scale=0.1)
    print(len(compiled))
