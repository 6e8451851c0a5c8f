"""One DeepSeek-V3.2 attention layer at its true dimensions: a prefill, then decode steps.

The weights, and the history that the cache starts with, are random. Each stage is timed; on the
virtual NPU, which has no times, its launches are counted. An NPU also runs the step as a graph.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

import npu_ops
from npu_ops import compat
from npu_ops.cli import targets

HIDDEN, QUERY_RANK, LATENT, HEADS, NOPE, ROPE, VALUE = 7168, 1536, 512, 128, 128, 64, 128
INDEX_HEADS, INDEX_WIDTH, TOP_K = 64, 128, 2048
SOFTMAX_SCALE = 0.1352  # (NOPE + ROPE) ** -0.5, times YaRN's correction
PREFILL_CHUNK = 256
Stage = Callable[[str], AbstractContextManager[object]]


class Meter:
    """Adds up each stage's milliseconds, or on the virtual NPU its launches."""

    def __init__(self, device: str) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self.counts_launches = device == "npu" and targets.is_virtual()
        self._wait = torch.get_device_module(device).synchronize

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        if self.counts_launches:
            with compat.trace() as trace:
                yield
            self.totals[stage] += trace.launches.total()
            return
        self._wait()
        start = time.perf_counter()
        yield
        self._wait()
        self.totals[stage] += (time.perf_counter() - start) * 1e3


class Step(NamedTuple):
    """One request's new tokens. All that changes is in tensors, so that a graph can follow it."""

    hidden: Tensor  # [tokens, HIDDEN]
    positions: Tensor
    slots: Tensor
    query_lens: Tensor
    key_lens: Tensor
    table: Tensor


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """MLA's rope pairs neighbouring channels. x is [tokens, heads, ROPE]."""
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x.dtype)


class Layer:
    def __init__(self, dtype: torch.dtype, device: str) -> None:
        def weight(*shape: int) -> Tensor:
            bound = (3 / shape[-1]) ** 0.5
            return torch.empty(shape, dtype=dtype, device=device).uniform_(-bound, bound)

        self.query_down = weight(QUERY_RANK, HIDDEN)
        self.query_up = weight(HEADS * (NOPE + ROPE), QUERY_RANK)
        self.kv_down = weight(LATENT + ROPE, HIDDEN)
        self.key_up, self.value_up = weight(HEADS, NOPE, LATENT), weight(HEADS, VALUE, LATENT)
        self.output = weight(HIDDEN, HEADS * VALUE)
        self.index_query = weight(INDEX_HEADS * INDEX_WIDTH, QUERY_RANK)
        self.index_key, self.index_weights = (
            weight(INDEX_WIDTH, HIDDEN),
            weight(INDEX_HEADS, HIDDEN),
        )
        self.index_norm = torch.ones(INDEX_WIDTH).to(device), torch.zeros(INDEX_WIDTH).to(device)
        self.frequencies = npu_ops.rotary_inv_freq(
            [1], ROPE, scaling="yarn", scale=40, max_positions=4096
        )[0].to(device)
        # Ascend's int8 indexer takes only float16 scales.
        self.scale_dtype = torch.float16 if device == "npu" else torch.float32
        self.pool = npu_ops.PagedCache(
            {
                "latent": ((1, LATENT), dtype),
                "rope": ((1, ROPE), dtype),
                "index": ((1, INDEX_WIDTH), torch.int8),
                "index_scale": ((1,), self.scale_dtype),
            },
            device=device,
        )

    def invent_history(self, tokens: int) -> None:
        latent, rope = (
            torch.randn(tokens, 1, LATENT + ROPE).to(self.output.dtype).split([LATENT, ROPE], -1)
        )
        index, scale = npu_ops.npu_dynamic_quant(torch.randn(tokens, 1, INDEX_WIDTH))
        rows = {"latent": latent, "rope": rope, "index": index}
        rows["index_scale"] = scale.to(self.scale_dtype)
        self.pool.append({name: each.to(self.pool.device) for name, each in rows.items()})

    def make_room(self, hidden: Tensor) -> Step:
        pool, first, tokens = self.pool, self.pool.length(), len(hidden)
        positions = torch.arange(first, first + tokens, device=hidden.device)
        slots, key_lens = pool.extend(tokens), pool.lengths([0])
        query_lens = torch.full_like(key_lens, tokens)
        return Step(hidden, positions, slots, query_lens, key_lens, pool.block_table([0]))

    def __call__(self, step: Step, timed: Stage = nullcontext) -> Tensor:
        hidden, positions, slots, query_lens, key_lens, table = step
        pool, tokens = self.pool, len(hidden)
        with timed("projections (torch)"):
            angles = positions[:, None] * self.frequencies
            cos, sin = angles.cos(), angles.sin()
            compressed = rms_norm(linear(hidden, self.query_down), [QUERY_RANK])
            query = linear(compressed, self.query_up).view(tokens, HEADS, NOPE + ROPE)
            # Folding key_up into the query spares expanding the cache.
            absorbed = (query[..., :NOPE].transpose(0, 1) @ self.key_up).transpose(0, 1)
            new = linear(hidden, self.kv_down)[:, None]
            latent = rms_norm(new[..., :LATENT], [LATENT])
            query_rope, key_rope = (
                turn(query[..., NOPE:], cos, sin),
                turn(new[..., LATENT:], cos, sin),
            )
            index_query = linear(compressed, self.index_query).view(tokens, INDEX_HEADS, -1)
            index_key, weights = linear(hidden, self.index_key), linear(hidden, self.index_weights)

        with timed("write_cache"):
            latents = npu_ops.write_cache(pool.pages("latent"), slots, latent)
            ropes = npu_ops.write_cache(pool.pages("rope"), slots, key_rope)

        with timed("indexer_prolog"):
            keys, key_scale = pool.pages("index"), pool.pages("index_scale")
            codes, query_scale, weights = npu_ops.indexer_prolog(
                index_query, index_key, weights, cos, sin, *self.index_norm, keys, key_scale, slots
            )

        with timed("lightning_indexer"):
            indices = npu_ops.lightning_indexer(
                codes,
                keys,
                weights,
                query_scale=query_scale,
                key_scale=key_scale,
                query_lens=query_lens,
                key_lens=key_lens,
                block_table=table,
                layout="TND",
                top_k=TOP_K,
                sorted=False,
            )

        with timed("sparse_attention"):
            attended = npu_ops.sparse_attention(
                absorbed,
                latents,
                latents,
                indices,
                SOFTMAX_SCALE,
                query_rope=query_rope,
                key_rope=ropes,
                query_lens=query_lens,
                key_lens=key_lens,
                block_table=table,
                layout="TND",
            )

        with timed("output (torch)"):
            values = (attended.transpose(0, 1) @ self.value_up.mT).transpose(0, 1)
            return linear(values.flatten(1), self.output)


def decode_in_a_graph(layer: Layer, hidden: Tensor, timed: Stage) -> Tensor:
    """Capture one token's step, replay it for each token, and return the last output."""
    npu = torch.get_device_module("npu")
    whole = layer.make_room(hidden)  # all at once, since the pool must not move after the capture
    inputs = hidden, whole.positions, whole.slots
    token, position, slot = (each[:1].clone() for each in inputs)
    one = torch.ones_like(whole.key_lens)
    step = Step(token, position, slot, one, position.int() + 1, whole.table)
    layer(step)  # an op's first call may copy constants to the card
    with npu.graph(graph := npu.NPUGraph()):
        out = layer(step)
    for number in range(len(hidden)):
        for buffer, values in zip((token, position, slot), inputs, strict=True):
            buffer.copy_(values[number : number + 1])
        step.key_lens.copy_(position + 1)
        with timed("replay"):
            graph.replay()
    return out


def difference(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).float().norm() / expected.float().norm())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=32768, help="tokens already in the cache")
    parser.add_argument("--prompt", type=int, default=256, help="tokens to prefill")
    parser.add_argument("--steps", type=int, default=8, help="tokens to decode")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=["float32", "bfloat16"],
        help="default: float32 on the CPU, and bfloat16 on a card",
    )
    parser.add_argument("--device", choices=["cpu", *targets.accelerators()], default="cpu")
    options = parser.parse_args()
    if options.history < 0 or min(options.prompt, options.steps) < 1:
        got = f"{options.history}, {options.prompt} and {options.steps}"
        parser.error(
            f"expected --history of 0 or more, and --prompt and --steps of 1 or more, got {got}"
        )

    torch.manual_seed(0)
    device, steps = options.device, options.steps
    dtype = getattr(torch, options.dtype or ("float32" if device == "cpu" else "bfloat16"))
    layer = Layer(dtype, device)
    layer.invent_history(options.history)
    hidden = torch.randn(options.prompt + steps, HIDDEN).to(device, dtype)
    chunks, new = hidden[: options.prompt].split(PREFILL_CHUNK), hidden[options.prompt :]
    if device != "cpu":  # a card's first call loads its kernels
        layer(layer.make_room(new[:1]))
        layer.pool.rollback(1)
    prefill, decode = Meter(device), Meter(device)
    for chunk in chunks:
        layer(layer.make_room(chunk), prefill)
    last = [layer(layer.make_room(token), decode) for token in new.split(1)][-1]

    print(f"Back end: {npu_ops.describe_backend('sparse_attention', device)}")
    print(f"{layer.pool.length()} tokens cached; threads: {torch.get_num_threads()}\n")
    unit, parts, digits = "ms a token", options.prompt, 3
    if decode.counts_launches:
        unit, parts, digits = "launches a call", len(chunks), 0
    print(f"{unit:<22}{'prefill':>9}{'decode':>9}")
    for stage, total in prefill.totals.items():
        print(f"{stage:<22}{total / parts:9.{digits}f}{decode.totals[stage] / steps:9.{digits}f}")

    if device == "npu":
        layer.pool.rollback(steps)
        replayed = decode_in_a_graph(layer, new, decode)
        print(f"{'all, in a graph':<31}{decode.totals['replay'] / steps:9.{digits}f}")
        error = difference(replayed, last)
        print(f"\nReplayed in a graph, the last output differs by {error:.1e}.")

    layer.pool.rollback(steps)
    error = difference(layer(layer.make_room(new))[-1:], last)
    print(f"\nRolled back and run as one prefill, the last output differs by {error:.1e}.")


if __name__ == "__main__":
    main()
