"""One long request over several ranks: each keeps every Nth page, and all get the same result.

    python examples/context_parallel.py    # two ranks
    torchrun --standalone --nproc-per-node 4 examples/context_parallel.py

The data is random. The ranks are CPU processes on gloo; with --device, each takes one card.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import npu_ops
from npu_ops import distributed, testing
from npu_ops.cli import targets

PAGE_SIZE, TOP_K, HEADS, SCALE = 128, 2048, 16, 0.1352
COLLECTIVES = {"cpu": "gloo", "npu": "hccl", "cuda": "nccl"}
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
    pool.append({name: each[own].to(pool.device) for name, each in rows.items()})


def paging(pool: npu_ops.PagedCache, length: int) -> dict[str, Any]:
    return {"block_table": pool.block_table([0]), "key_lens": [length]}


def indexer_inputs(
    pool: npu_ops.PagedCache, length: int, asked: dict[str, Tensor]
) -> dict[str, Any]:
    keys = {"key": pool.pages("index"), "key_scale": pool.pages("index_scale")}
    return {"query": asked["index"], "weights": asked["weights"], **keys, **paging(pool, length)}


def attend(ops: Any, pool: npu_ops.PagedCache, length: int, query: Tensor, indices: Tensor) -> Any:
    """`ops` is npu_ops or npu_ops.distributed: the calls are the same."""
    latents = pool.pages("latent")
    given = query, latents, latents[..., :512], indices, SCALE
    return ops.sparse_attention(*given, **paging(pool, length))


def check(
    whole: npu_ops.PagedCache, asked: dict[str, Tensor], indices: Tensor, out: Tensor
) -> None:
    inputs = indexer_inputs(whole, whole.length(), asked)
    if indices.is_cpu:
        assert torch.equal(indices, npu_ops.lightning_indexer(**inputs, top_k=TOP_K))
    else:  # a card may sum the heads in an order that depends on the shape
        testing.assert_valid_selection(indices, npu_ops.lightning_indexer_scores(**inputs))
    expected = attend(npu_ops, whole, whole.length(), asked["latent"], indices)
    torch.testing.assert_close(out, expected, rtol=0.03, atol=0.03)


@torch.inference_mode()
def decode(local_rank: int, options: argparse.Namespace, group: dict[str, Any]) -> None:
    if (device := options.device) != "cpu":
        torch.get_device_module(device).set_device(local_rank)
    dist.init_process_group(COLLECTIVES[device], **group)
    torch.manual_seed(0)  # every rank computes the same rows and queries, as copies of a model do
    # Rank 0 also keeps the whole context, only to check the result.
    own, whole = (npu_ops.PagedCache(STREAMS, page_size=PAGE_SIZE, device=device) for _ in range(2))
    length = 0
    for tokens in (options.context + 1, *[1] * (options.steps - 1)):
        keep_own(own, rows := new_rows(tokens), length)
        length += tokens
        asked = {
            "index": torch.randint(-127, 128, (1, 1, 64, 128), dtype=torch.int8),
            "weights": torch.randn(1, 1, 64),
            "latent": torch.randn(1, 1, HEADS, 576).bfloat16(),
        }
        asked = {name: each.to(device) for name, each in asked.items()}
        indices = distributed.lightning_indexer(**indexer_inputs(own, length, asked), top_k=TOP_K)
        out = attend(distributed, own, length, asked["latent"], indices)
        if dist.get_rank() == 0:
            whole.append({name: each.to(device) for name, each in rows.items()})
            check(whole, asked, indices, out)
            print(f"{length} tokens, {own.length()} on rank 0: the result of a single device")
    dist.destroy_process_group()


def decode_as_one_of_two(rank: int, options: argparse.Namespace, store: str) -> None:
    decode(rank, options, {"init_method": store, "rank": rank, "world_size": 2})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32766, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=4, help="tokens to decode")
    parser.add_argument("--device", choices=["cpu", *targets.accelerators()], default="cpu")
    options = parser.parse_args()
    if options.context < 0 or options.steps < 1:
        got = f"{options.context} and {options.steps}"
        parser.error(f"expected --context of 0 or more and --steps of 1 or more, got {got}")
    if "LOCAL_RANK" in os.environ:  # under torchrun
        decode(int(os.environ["LOCAL_RANK"]), options, {})
        return
    # The two ranks meet in a file and talk over loopback, so nothing is open to the network.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(decode_as_one_of_two, (options, store), nprocs=2)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
