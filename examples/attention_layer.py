"""One DeepSeek-V3.2 attention layer at its true dimensions: a prefill, then decode steps.

The weights, and the history that the cache starts with, are random. Each stage is timed.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

import npu_ops

HIDDEN, QUERY_RANK, LATENT, HEADS, NOPE, ROPE, VALUE = 7168, 1536, 512, 128, 128, 64, 128
INDEX_HEADS, INDEX_WIDTH, TOP_K = 64, 128, 2048
SOFTMAX_SCALE = 0.1352  # (NOPE + ROPE) ** -0.5, times YaRN's correction
PREFILL_CHUNK = 256


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """MLA's rope pairs neighbouring channels. x is [tokens, heads, ROPE]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)[:, None]).flatten(-2).to(x.dtype)


class Layer:
    def __init__(self, dtype: torch.dtype) -> None:
        def weight(*shape: int) -> Tensor:
            bound = (3 / shape[-1]) ** 0.5
            return torch.empty(shape, dtype=dtype).uniform_(-bound, bound)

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
        self.index_norm = torch.ones(INDEX_WIDTH), torch.zeros(INDEX_WIDTH)
        self.frequencies = npu_ops.rotary_inv_freq(
            [1], ROPE, scaling="yarn", scale=40, max_positions=4096
        )[0]
        self.pool = npu_ops.PagedCache(
            {
                "latent": ((1, LATENT), dtype),
                "rope": ((1, ROPE), dtype),
                "index": ((1, INDEX_WIDTH), torch.int8),
                "index_scale": ((1,), torch.float32),
            }
        )

    def invent_history(self, tokens: int) -> None:
        latent, rope = (
            torch.randn(tokens, 1, LATENT + ROPE).to(self.output.dtype).split([LATENT, ROPE], -1)
        )
        index, scale = npu_ops.npu_dynamic_quant(torch.randn(tokens, 1, INDEX_WIDTH))
        self.pool.append({"latent": latent, "rope": rope, "index": index, "index_scale": scale})

    def __call__(self, hidden: Tensor, timed: Stopwatch) -> Tensor:
        """Take one request's new tokens, [tokens, HIDDEN]."""
        pool, tokens = self.pool, len(hidden)
        with timed("projections (torch)"):
            angles = (torch.arange(tokens) + pool.length())[:, None] * self.frequencies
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
            slots = pool.extend(tokens)
            latents = npu_ops.write_cache(pool.pages("latent"), slots, latent)
            ropes = npu_ops.write_cache(pool.pages("rope"), slots, key_rope)
            table, key_lens = pool.block_table([0]), pool.lengths([0])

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
                query_lens=[tokens],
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
                query_lens=[tokens],
                key_lens=key_lens,
                block_table=table,
                layout="TND",
            )

        with timed("output (torch)"):
            values = (attended.transpose(0, 1) @ self.value_up.mT).transpose(0, 1)
            return linear(values.flatten(1), self.output)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=32768, help="tokens already in the cache")
    parser.add_argument("--prompt", type=int, default=256, help="tokens to prefill")
    parser.add_argument("--steps", type=int, default=8, help="tokens to decode")
    parser.add_argument(
        "--dtype", type=str.lower, choices=["float32", "bfloat16"], default="float32"
    )
    options = parser.parse_args()
    if options.history < 0 or min(options.prompt, options.steps) < 1:
        got = f"{options.history}, {options.prompt} and {options.steps}"
        parser.error(
            f"expected --history of 0 or more, and --prompt and --steps of 1 or more, got {got}"
        )

    torch.manual_seed(0)
    layer = Layer(dtype := getattr(torch, options.dtype))
    layer.invent_history(options.history)
    hidden = torch.randn(options.prompt + options.steps, HIDDEN).to(dtype)
    prefill, decode = Stopwatch(), Stopwatch()
    for chunk in hidden[: options.prompt].split(PREFILL_CHUNK):
        layer(chunk, prefill)
    last = [layer(token, decode) for token in hidden[options.prompt :].split(1)][-1]

    print(f"Back end: {npu_ops.describe_backend('sparse_attention')}")
    print(f"{layer.pool.length()} tokens cached; threads: {torch.get_num_threads()}\n")
    print(f"{'ms a token':<22}{'prefill':>9}{'decode':>9}")
    for stage, seconds in prefill.seconds.items():
        each = seconds / options.prompt, decode.seconds[stage] / options.steps
        print(f"{stage:<22}{each[0] * 1e3:9.3f}{each[1] * 1e3:9.3f}")

    layer.pool.rollback(options.steps)
    at_once = layer(hidden[options.prompt :], Stopwatch())[-1:]
    difference = (at_once - last).float().norm() / last.float().norm()
    print(f"\nRolled back and run as one prefill, the last output differs by {difference:.1e}.")


if __name__ == "__main__":
    main()
