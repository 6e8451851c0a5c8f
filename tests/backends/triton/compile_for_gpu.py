"""Has Triton compile each launch for a GPU that is not there, in place of running it.

It prints as JSON how many kernels there are after each of several lengths, and which files the
kernels of some other forms come from. With `--resources`, it prints what each of those takes of a
multiprocessor instead.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import npu_ops
from npu_ops import testing
from npu_ops.backends import BACKENDS
from npu_ops.backends.triton import runtime
from npu_ops.ops.kv_cache.write_packed import empty_packed_cache

from support.inputs.attention import FP8, mla_request, packed, random_request, stored

SHARED_BYTES = 227 << 10
PRODUCT = r"tt\.dot .*? : tensor<\d+x(\d+)x\w+, #ttg\.dot_op<[^>]*kWidth = (\d+)"
compiled = {}  # by the hash of each kernel's binary


def install(capability=90):
    def run(self, *arguments, grid, warmup, **options):
        kernel = real_run(self, *arguments, grid=grid, warmup=True, **options)
        assert kernel.metadata.shared <= SHARED_BYTES, (kernel.name, kernel.metadata.shared)
        # Triton miscompiles a product that is shorter than what four lanes hold of it.
        for length, a_lane in re.findall(PRODUCT, kernel.asm.get("ttgir", "")):
            assert int(length) >= 4 * int(a_lane), (kernel.name, length, a_lane)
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


def attend_as_v4(format, keys, tokens, heads=64, k=512, dtype=torch.bfloat16):
    pages = -(-keys // 64)
    cache = empty_packed_cache(format, 1, 64) if format else torch.zeros(1, 64, 1, 512).bfloat16()
    table = torch.zeros(1, pages, dtype=torch.int32)
    npu_ops.compressed_attention(
        torch.zeros(1, tokens, heads, 512, dtype=dtype),
        cache,
        0.1,
        compressed=cache,
        indices=torch.zeros(1, tokens, 1, k, dtype=torch.int32),
        compress_ratio=4,
        window_table=table,
        block_table=table,
        key_lens=[keys],
        sinks=torch.zeros(heads),
    )


def launch_v4(keys, tokens):
    attend_as_v4("flashmla_v4", keys, 100 + tokens)  # enough queries that none is split
    cache, slots = empty_packed_cache("flashmla_v4"), torch.zeros(tokens, dtype=torch.int64)
    npu_ops.write_packed_cache(cache, slots, torch.ones(tokens, 1, 512).bfloat16())
    cache, table = empty_packed_cache("mxfp4_index", 2, 64), torch.ones(1, keys).int()
    batch = {"block_table": table, "key_lens": [keys], "query_lens": [tokens]}
    state, new = torch.zeros(2, 4, 512), torch.ones(2, tokens, 256).bfloat16()
    parameters = torch.ones(4, 256), torch.ones(128), torch.ones(32)
    npu_ops.compress(cache, state, *new, *parameters, state_table=table, hadamard=True, **batch)
    given = testing.indexer_inputs([1], tokens, dtype=torch.uint8, layout="TND") | batch
    given |= {"key": cache.values, "key_scale": cache.scales}
    npu_ops.lightning_indexer_scores(**given, compress_ratio=4)


def resources(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return f"{usage[1]} registers, {usage[2]} bytes of stack, {kernel.metadata.shared} shared"


def score_mxfp4(page_size, rounding):
    given = testing.indexer_inputs([300], 2, dtype=torch.uint8, page_size=page_size)
    npu_ops.lightning_indexer_scores(**given, rounding=rounding)


def attend_as_v32(cache_dtype):
    given = stored([mla_request(140, 132, heads=64, cache_dtype=cache_dtype)], "TND", 64)
    given = packed(given, "flashmla") if cache_dtype else given | {"value": given["key"]}
    npu_ops.sparse_attention(**given, scale=0.1, sinks=torch.zeros(64), return_lse=True)


FORMS = {
    "top-k of 128K": partial(npu_ops.topk, torch.ones(1, 1 << 17), 2048),
    "top-k of 256K": partial(npu_ops.topk, torch.ones(1, 1 << 18), 2048),
    "MXFP4, fast": partial(score_mxfp4, 64, "fast"),
    "MXFP4 in small pages": partial(score_mxfp4, 16, "fp32"),
    "V3.2, packed": partial(attend_as_v32, FP8),
    "V3.2, floats": partial(attend_as_v32, None),
    "V4, FlashMLA's rows": partial(attend_as_v4, "flashmla_v4", 8192, 132),
    "V4, Ascend's rows": partial(attend_as_v4, "ascend_v4", 8192, 1),
    "V4, floats": partial(attend_as_v4, None, 8192, 132),
    "V4, in float32": partial(attend_as_v4, "flashmla_v4", 8192, 1, dtype=torch.float32),
}


def kernels_of(launch):
    compiled.clear()
    launch()
    return list(compiled.values())


def print_resources():
    for title, launch in FORMS.items():
        print(title, *(f"  {x.name}: {resources(x)}" for x in kernels_of(launch)), sep="\n")


def print_report():
    counts = []
    for lengths in ((300, 17), (257, 16), (384, 17)):
        launch_all(*lengths)
        launch_v4(*lengths)
        counts.append(len(compiled))
    files = {title: [x.src.fn.module for x in kernels_of(run)] for title, run in FORMS.items()}
    print(json.dumps({"counts": counts, "files": files}))


if __name__ == "__main__":
    install()
    os.environ["NPU_OPS_BACKEND"] = "triton"
    (print_resources if "--resources" in sys.argv else print_report)()
