"""DeepSeek-V4's decode loop on the ops and a paged cache, at V4-Flash's dimensions.

One layer selects among entries of 4 tokens, and one attends to every entry of 128. Random numbers
stand for the model's projections. Each step is checked against the formulas on the whole history,
with no cache and no quantisation, and each op is timed.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import npu_ops

HEADS, WIDTH, ROPE, WINDOW = 64, 512, 64, 128
INDEX_HEADS, INDEX_WIDTH, TOP_K = 64, 128, 512
PREFILL_CHUNK, MAX_ROLLBACK = 2048, 8
INV_FREQ = 160000.0 ** (-torch.arange(0, ROPE, 2) / ROPE)
ROW_BYTES = {"flashmla_v4": 584, "mxfp4_index": 68}
milliseconds: dict[str, list[float]] = defaultdict(list)


@contextmanager
def timed(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    milliseconds[stage].append((time.perf_counter() - start) * 1e3)


def packed_stream(format: str, **options: int) -> tuple[Any, ...]:
    return (1, ROW_BYTES[format]), torch.uint8, {"format": format, **options}


class Compressor:
    """It owns two streams: its entries, and the state that its next entry pools."""

    def __init__(self, name: str, format: str, ratio: int, groups: int, tokens: int) -> None:
        self.name, self.format, self.ratio, self.groups = name, format, ratio, groups
        width = INDEX_WIDTH if format == "mxfp4_index" else WIDTH
        self.bias, self.gain = torch.randn(ratio, groups * width), torch.rand(width) + 0.5
        self.values, self.logits = torch.randn(2, tokens, groups * width, dtype=torch.bfloat16)
        state = {"ratio": ratio, "state_groups": groups}
        self.streams = {
            name: packed_stream(format, ratio=ratio),
            f"{name} state": ((2 * groups * width,), torch.float32, state),
        }

    def entries(self, pool: npu_ops.PagedCache) -> npu_ops.PackedViews:
        return npu_ops.packed_views(pool.pages(self.name), self.format)

    def add(self, pool: npu_ops.PagedCache, new: slice) -> None:
        entries, state = self.entries(pool), f"{self.name} state"
        paging: dict[str, Any] = {
            "block_table": pool.block_table([0], self.name),
            "state_table": pool.block_table([0], state),
            "key_lens": pool.lengths([0]),
        }
        inputs = self.values[None, new], self.logits[None, new], self.bias, self.gain, INV_FREQ
        with timed(f"compress, {self.name}"):
            npu_ops.compress(entries, pool.pages(state), *inputs, **paging)

    def by_formula(self) -> Tensor:
        """Return every entry of the whole history."""
        count = len(self.values) // self.ratio
        values, logits = (
            x[: count * self.ratio].float().view(count, *self.bias.shape)
            for x in (self.values, self.logits)
        )
        logits = logits + self.bias
        if self.groups == 2:  # the lower halves belong to the next entry
            logits, values = (
                torch.cat([x.roll(1, 0).chunk(2, -1)[0], x.chunk(2, -1)[1]], 1)
                for x in (logits, values)
            )
            logits[:1, : self.ratio] = -torch.inf
        x = torch.rms_norm((logits.softmax(1) * values).sum(1), self.gain.shape, self.gain, 1e-6)
        angles = torch.arange(count)[:, None] * self.ratio * INV_FREQ
        x[:, -ROPE:].view(torch.complex64).mul_(torch.polar(torch.ones_like(angles), angles))
        return x


class Layer:
    def __init__(self, ratio: int, tokens: int) -> None:
        self.ratio, self.window = ratio, f"window {ratio}"
        self.rows, self.sinks = torch.randn(tokens, 1, WIDTH).bfloat16(), torch.randn(HEADS)
        groups = 2 if ratio == 4 else 1
        self.compressors = [Compressor(f"entries of {ratio}", "flashmla_v4", ratio, groups, tokens)]
        if ratio == 4:
            self.compressors.append(Compressor("index keys", "mxfp4_index", 4, 2, tokens))
        self.exact = [each.by_formula() for each in self.compressors]
        self.streams = {self.window: packed_stream("flashmla_v4", window=WINDOW)}
        for each in self.compressors:
            self.streams |= each.streams

    def add(self, pool: npu_ops.PagedCache, new: slice) -> npu_ops.PackedViews:
        """Cache the tokens that the pool was just extended by, and return the window."""
        window = npu_ops.packed_views(pool.pages(self.window), "flashmla_v4")
        slots = pool.slots(self.window, new.stop - new.start)
        with timed("write_packed_cache"):
            npu_ops.write_packed_cache(window, slots, self.rows[new])
        for each in self.compressors:
            each.add(pool, new)
        return window

    def decode(self, pool: npu_ops.PagedCache, position: int) -> str:
        """Run the newest token, and say how far it is from the formulas."""
        window, entries = self.add(pool, slice(position, position + 1)), self.compressors[0]
        paging: dict[str, Any] = {
            "block_table": pool.block_table([0], entries.name),  # the index keys' too
            "key_lens": pool.lengths([0]),
            "compress_ratio": self.ratio,
        }
        indices, chosen, note = None, self.exact[0][: (position + 1) // self.ratio], ""
        if self.ratio == 4:
            indices, overlap = self.select(pool, paging, len(chosen))
            chosen, note = chosen[indices[indices >= 0]], f", {overlap:.0%} of the exact selection"
        query, rows = torch.randn(1, 1, HEADS, WIDTH).bfloat16(), entries.entries(pool)
        paging["window_table"] = pool.block_table([0], self.window)
        with timed(f"compressed_attention, {entries.name}"):
            out = npu_ops.compressed_attention(
                query,
                window,
                WIDTH**-0.5,
                compressed=rows,
                indices=indices,
                sinks=self.sinks,
                **paging,
            )

        seen = torch.cat([self.rows[: position + 1, 0][-WINDOW:].float(), chosen])
        logits = torch.cat([query[0, 0].float() @ seen.T * WIDTH**-0.5, self.sinks[:, None]], 1)
        expected = logits.softmax(1)[:, :-1] @ seen
        error = float((out[0, 0] - expected).norm() / expected.norm())
        assert error < 0.06, f"fp8 rows explain an error of about 0.04, but not {error}"
        return f"error {error:.3f}{note}"

    def select(
        self, pool: npu_ops.PagedCache, paging: dict[str, Any], count: int
    ) -> tuple[Tensor, float]:
        query, weights = torch.randn(1, 1, INDEX_HEADS, INDEX_WIDTH), torch.rand(1, 1, INDEX_HEADS)
        keys, scales, _ = self.compressors[1].entries(pool)
        with timed("mxfp4_quant and lightning_indexer"):
            values, query_scale = npu_ops.mxfp4_quant(query)
            indices: Tensor = npu_ops.lightning_indexer(
                values,
                keys,
                weights,
                query_scale=query_scale,
                key_scale=scales,
                top_k=TOP_K,
                sorted=False,
                **paging,
            )
        scores = (self.exact[1][:count] @ query[0, 0].T).relu() @ weights[0, 0]
        best = scores.topk(min(TOP_K, count)).indices
        overlap = float(torch.isin(best, indices).float().mean()) if count else 1.0
        assert overlap > 0.6, f"4-bit keys keep most of the selection, but these kept {overlap}"
        return indices, overlap


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32764, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=8, help="tokens to decode")
    options = parser.parse_args()
    context, steps = options.context, options.steps
    if context < 0 or steps < 1:
        got = f"{context} and {steps}"
        parser.error(f"expected --context of 0 or more and --steps of 1 or more, got {got}")

    torch.manual_seed(0)
    layers = [Layer(ratio, context + steps) for ratio in (4, 128)]
    pool = npu_ops.PagedCache(layers[0].streams | layers[1].streams, max_rollback=MAX_ROLLBACK)
    print(f"Back end: {npu_ops.describe_backend('compressed_attention', 'cpu')}\n")
    for start in range(0, context, PREFILL_CHUNK):
        chunk = slice(start, min(start + PREFILL_CHUNK, context))
        pool.extend(chunk.stop - chunk.start)
        for layer in layers:
            layer.add(pool, chunk)

    def step() -> str:
        pool.extend(1)
        notes = (f"ratio {x.ratio}: {x.decode(pool, pool.length() - 1)}" for x in layers)
        return f"{pool.length()} tokens; " + "; ".join(notes)

    milliseconds.clear()
    for number in range(1, steps + 1):
        print(f"step {number}: {step()}")
    pool.rollback(drafts := min(steps, MAX_ROLLBACK))
    print(f"after a rollback of {drafts}: {step()}")

    print(f"\nThe median decode step, on {torch.get_num_threads()} threads:")
    for stage, times in milliseconds.items():
        print(f"  {stage:<40}{statistics.median(times):7.3f} ms")
    megabytes, pages = pool.usage().memory_bytes / 1e6, len(pool.pages(layers[0].window))
    print(f"\nThe cache takes {megabytes:.1f} MB, and a token adds {pool.bytes_per_token} bytes.")
    print(f"Each window has room for {pages} pages of {pool.page_size} tokens.")


if __name__ == "__main__":
    main()
