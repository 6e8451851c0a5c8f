"""A decode loop at DeepSeek-V3.2's shape: append a key, then pick the 2048 worth attending to.

The data is random, so nothing is downloaded. Every step is checked against the reference.
"""

import argparse
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops import compat, testing
from npu_ops.bench import indexer_baselines as baselines
from npu_ops.bench import timing
from npu_ops.cli import targets

HEADS, WIDTH, PAGE_SIZE, TOP_K = 64, 128, 128, 2048


def quantise(x: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return int8 codes, and an fp16 scale for each vector. An NPU quantises only 16-bit floats."""
    x = x if device.type == "cpu" else x.to(device, torch.bfloat16)
    codes, scale = npu_ops.npu_dynamic_quant(x)
    return codes, scale.half()


def cache_keys(pool: npu_ops.PagedCache, keys: Tensor, q_lens: Tensor) -> None:
    """Append a ragged batch's new keys, packed end to end. Request b is the pool's sequence b."""
    offsets = npu_ops.build_decoder_info(q_lens).q_offsets
    assert offsets is not None
    codes, scales = quantise(keys, pool.device)
    for request, (start, end) in enumerate(pairwise(offsets.tolist())):
        pool.append({"key": codes[start:end], "key_scale": scales[start:end]}, seq=request)


def new_step(pool: npu_ops.PagedCache) -> dict[str, Any]:
    """Stand in for the model: cache one key for each request, and return the indexer's inputs."""
    requests = len(pool.seqs)
    q_lens = torch.ones(requests, dtype=torch.int32)
    cache_keys(pool, torch.randn(requests, 1, WIDTH), q_lens)
    query, query_scale = quantise(torch.randn(requests, HEADS, WIDTH), pool.device)
    return {
        "query": query,
        "query_scale": query_scale,
        "weights": (torch.randn(requests, HEADS) / HEADS**0.5).to(pool.device, torch.half),
        "key": pool.pages("key"),
        "key_scale": pool.pages("key_scale"),
        "block_table": pool.block_table(pool.seqs),
        "query_lens": q_lens.to(pool.device),
        "key_lens": pool.lengths(pool.seqs),
        "layout": "TND",
    }


def select(step: dict[str, Any]) -> Tensor:
    """Return int32 [requests, 1, TOP_K]: the best positions, and -1 where keys run out."""
    return npu_ops.lightning_indexer_decode(
        idx_query=step["query"],
        idx_query_scale=step["query_scale"],
        idx_key_cache=step["key"],
        idx_key_scale=step["key_scale"],
        idx_weight=step["weights"],
        act_seq_key=step["key_lens"],
        block_table=step["block_table"],
        selected_count=TOP_K,
    )


def check(indices: Tensor, step: dict[str, Any]) -> list[int]:
    """Compare a selection with the reference on the CPU, and return each row's best position."""
    on_cpu: dict[str, Any] = {
        name: x.cpu() if isinstance(x, Tensor) else x for name, x in step.items()
    }
    scores = npu_ops.lightning_indexer_scores(**on_cpu, rounding="ascend", backend="reference")
    exact = indices.device.type != "npu"  # an A5 selects on bfloat16 scores, in no order
    testing.assert_valid_selection(indices, scores, sorted=exact, rtol=1e-4 if exact else 1e-2)
    chosen = indices.cpu().long().clamp(min=0)
    return chosen.gather(-1, scores.gather(-1, chosen).argmax(-1, keepdim=True)).flatten().tolist()


def print_cost_on_a_card(step: dict[str, Any], device: str) -> None:
    if device == "npu" and targets.is_virtual():
        with compat.trace() as trace:
            select(step)
        print(f"\nThe virtual NPU has no times. A step is {trace.launches.total()} launches.")
        return

    def select_and_wait() -> None:
        select(step)
        torch.get_device_module(device).synchronize()

    seconds = timing.best_times({"ours": select_and_wait}, 1)["ours"]
    print(f"\nThe last step, on {device}: {seconds * 1e3:.3f} ms")


def print_speed(step: dict[str, Any]) -> None:
    times = timing.best_times({"ours": partial(select, step)} | baselines.finalists(step, TOP_K), 1)
    ours, fastest = times.pop("ours"), min(times.values())
    print(f"\nThe last step, on {torch.get_num_threads()} threads:")
    print(f"  npu_ops                      {ours * 1e3:8.2f} ms")
    print(f"  fastest PyTorch composition  {fastest * 1e3:8.2f} ms")
    print(f"  speed-up                     {fastest / ours:8.2f}x")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32765, help="tokens in the longest prompt")
    parser.add_argument("--steps", type=int, default=8, help="tokens to decode")
    parser.add_argument("--device", choices=["cpu", *targets.accelerators()], default="cpu")
    options = parser.parse_args()
    if options.context < 0 or options.steps < 1:
        parser.error(
            "expected --context of 0 or more and --steps of 1 or more, "
            f"got {options.context} and {options.steps}"
        )

    torch.manual_seed(0)
    prompts = [options.context, options.context // 4, options.context // 32]
    streams = {"key": ((1, WIDTH), torch.int8), "key_scale": ((1,), torch.float16)}
    pool = npu_ops.PagedCache(streams, page_size=PAGE_SIZE, device=options.device)
    cache_keys(pool, torch.randn(sum(prompts), 1, WIDTH), torch.tensor(prompts))
    print(f"{HEADS} heads of {WIDTH}, int8 keys in pages of {PAGE_SIZE}, top {TOP_K}")
    print(f"Back end: {npu_ops.describe_backend('lightning_indexer_decode', options.device)}\n")

    for number in range(1, options.steps + 1):
        step = new_step(pool)
        best = ", ".join(f"{position:5}" for position in check(select(step), step))
        lengths = step["key_lens"].tolist()
        print(f"step {number}: keys {lengths}, best [{best}], matches the reference")
    if options.device == "cpu":
        print_speed(step)
    else:
        print_cost_on_a_card(step, options.device)


if __name__ == "__main__":
    main()
