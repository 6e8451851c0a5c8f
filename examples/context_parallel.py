"""One long request over several ranks: each keeps every Nth page, and all get the same result.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

The data is random, and the ranks are CPU processes on gloo. For devices, name their backend in
init_process_group, and put the pools and tensors on each rank's device.
"""

import argparse
import os
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import npu_ops
from npu_ops import distributed

PAGE_SIZE, TOP_K, HEADS, SCALE = 128, 2048, 16, 0.1352
STREAMS = {
    "index": ((1, 128), torch.int8),
    "index_scale": ((1,), torch.float32),
    "latent": ((1, 576), torch.bfloat16),
}


def new_rows(tokens: int) -> dict[str, Tensor]:
    index, scale = npu_ops.npu_dynamic_quant(torch.randn(tokens, 1, 128))
    return {"index": index, "index_scale": scale, "latent": torch.randn(tokens, 1, 576).bfloat16()}


def keep_own(pool: npu_ops.PagedCache, rows: dict[str, Tensor], first: int) -> None:
    pages = (first + torch.arange(len(rows["index"]))) // PAGE_SIZE
    own = pages % dist.get_world_size() == dist.get_rank()
    pool.append({name: each[own] for name, each in rows.items()})


def step(
    ops: Any, pool: npu_ops.PagedCache, length: int, asked: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """`ops` is npu_ops or npu_ops.distributed: the calls are the same."""
    paged = {"block_table": pool.block_table([0]), "key_lens": [length]}
    indices = ops.lightning_indexer(
        asked["index"],
        pool.pages("index"),
        asked["weights"],
        key_scale=pool.pages("index_scale"),
        top_k=TOP_K,
        **paged,
    )
    latents = pool.pages("latent")
    return indices, ops.sparse_attention(
        asked["latent"], latents, latents[..., :512], indices, SCALE, **paged
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32766, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=4, help="tokens to decode")
    options = parser.parse_args()
    if options.context < 0 or options.steps < 1:
        got = f"{options.context} and {options.steps}"
        parser.error(f"expected --context of 0 or more and --steps of 1 or more, got {got}")
    if "RANK" not in os.environ:  # not under torchrun
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        local = ["--standalone", "--local-addr=127.0.0.1"]
        sys.exit(subprocess.run([*torchrun, *local, __file__, *sys.argv[1:]]).returncode)

    dist.init_process_group("gloo")
    torch.manual_seed(0)  # every rank computes the same rows and queries, as copies of a model do
    # Rank 0 also keeps the whole context, only to check the result.
    own, whole = (npu_ops.PagedCache(STREAMS, page_size=PAGE_SIZE) for _ in range(2))
    length = 0
    for tokens in (options.context + 1, *[1] * (options.steps - 1)):
        keep_own(own, rows := new_rows(tokens), length)
        length += tokens
        asked = {
            "index": torch.randint(-127, 128, (1, 1, 64, 128), dtype=torch.int8),
            "weights": torch.randn(1, 1, 64),
            "latent": torch.randn(1, 1, HEADS, 576).bfloat16(),
        }
        indices, out = step(distributed, own, length, asked)
        if dist.get_rank() == 0:
            whole.append(rows)
            expected = step(npu_ops, whole, length, asked)
            assert torch.equal(indices, expected[0])
            torch.testing.assert_close(out, expected[1], rtol=0.03, atol=0.03)
            print(f"{length} tokens, {own.length()} on rank 0: the result of a single device")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
