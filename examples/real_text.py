"""Runs the indexer on a language model's real queries and keys, and shows what attention it keeps.
Then runs the model with sparse attention in every layer, and reports its perplexity.

This is no trained indexer: it sees the model's true queries and keys, so it tests selection and
quantisation, and saves no work.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import common
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import npu_ops

MOST_TOKENS, QUERIES = 4096, 64
KEEP_ONE_IN = 16
SPARSE_TOKENS, SPARSE_ONE_IN = 2048, 8
SINKS = 4  # the first tokens draw attention whatever they say


class Layer(NamedTuple):
    attention: Tensor  # [KV heads, queries, tokens]: true softmax, averaged over the query heads
    chosen: Tensor  # [KV heads, queries, kept]


def run_indexer(query: Tensor, key: Tensor, positions: Tensor, kept: int) -> Tensor:
    """One KV head a request: query [requests, queries, heads, D], key [requests, tokens, D]."""
    # Most raw dot products are negative, and ReLU would erase them. Taking one vector off every key
    # cures that and leaves softmax unchanged. Never do this to a trained indexer.
    # The mean is of keys that every query with a choice to make has already seen.
    key = key - key[:, SINKS:kept].mean(1, keepdim=True)
    query_codes, query_scale = npu_ops.npu_dynamic_quant(query)
    key_codes, key_scale = npu_ops.npu_dynamic_quant(key[:, :, None])
    up_to_itself = torch.stack([torch.zeros_like(positions), positions + 1], -1)
    indices = npu_ops.lightning_indexer(
        query_codes,
        key_codes,
        torch.ones_like(query_scale),
        query_scale=query_scale,
        key_scale=key_scale,
        causal=False,
        key_ranges=up_to_itself.expand(len(key), -1, -1),
        top_k=kept,
    )
    return indices[:, :, 0].long()


def by_kv_head(query: Tensor, kv_heads: int) -> Tensor:
    return torch.unflatten(query, 0, (kv_heads, -1)).transpose(1, 2)


def use_attention(model: Any, attend: Any) -> None:
    AttentionInterface.register("example", attend)
    AttentionMaskInterface.register("example", sdpa_mask)
    model.set_attn_implementation("example")


def measure_layer(query: Tensor, key: Tensor, scaling: float, positions: Tensor) -> Layer:
    """Takes one layer's query [heads, tokens, D] and key [KV heads, tokens, D], after rope."""
    query = by_kv_head(query[:, positions], len(key))
    logits = torch.einsum("hqgd,htd->hqgt", query, key) * scaling
    future = torch.arange(key.shape[1]) > positions[:, None, None]
    attention = logits.masked_fill(future, -torch.inf).softmax(-1).mean(2)
    return Layer(attention, run_indexer(query, key, positions, key.shape[1] // KEEP_ONE_IN))


def measure_model(model: Any, token_ids: Tensor, positions: Tensor) -> list[Layer]:
    layers: list[Layer] = []

    def attend(module: Any, query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Any:
        scaling = options.get("scaling") or query.shape[-1] ** -0.5
        layers.append(measure_layer(query[0], key[0], scaling, positions))
        print(f"\rlayer {len(layers)} of {model.config.num_hidden_layers}", end="", file=sys.stderr)
        return sdpa_attention_forward(module, query, key, *rest, **options)

    use_attention(model, attend)
    model.base_model(token_ids[None], use_cache=False)
    print(file=sys.stderr)
    return layers


def attend_sparsely(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, D], and returns [1, tokens, heads, D]."""
    _, kv_heads, tokens, width = key.shape
    indices = run_indexer(
        by_kv_head(query[0], kv_heads), key[0], torch.arange(tokens), tokens // SPARSE_ONE_IN
    )
    scale = options.get("scaling") or width**-0.5
    out = npu_ops.sparse_attention(query, key, value, indices[None], scale, layout="BNSD")
    return out.transpose(1, 2), None


def late_perplexity(model: Any, token_ids: Tensor, attend: Any) -> float:
    """Of the second half, where a query has many more keys than it keeps."""
    use_attention(model, attend)
    half = len(token_ids) // 2
    logits = model(token_ids[None], use_cache=False).logits[0, half - 1 : -1]
    return float(torch.nn.functional.cross_entropy(logits, token_ids[half:]).exp())


def mass_kept(layers: list[Layer], positions: Tensor) -> dict[str, Tensor]:
    """Return each selection's share of the true attention, for each layer."""
    attention, chosen = (torch.stack(parts) for parts in zip(*layers, strict=True))
    kept = chosen.shape[-1]
    window = positions[:, None] - torch.arange(kept)
    sinks = torch.arange(SINKS).expand(len(positions), -1)
    selections = {
        "oracle (the best possible set)": attention.topk(kept).indices,
        "lightning_indexer, int8": chosen,
        f"first {SINKS} + last {kept - SINKS}": torch.cat([sinks, window[:, :-SINKS]], 1),
        f"last {kept}": window,
    }
    return {
        name: attention.gather(-1, tokens.expand_as(chosen)).sum(-1).mean((1, 2))
        for name, tokens in selections.items()
    }


def draw(layers: list[Layer], masses: dict[str, Tensor], positions: Tensor) -> Figure:
    middle = len(layers) // 2
    attention, chosen = layers[middle].attention[0], layers[middle].chosen[0]
    figure = Figure(figsize=(12, 9), layout="constrained")
    truth, selection, by_layer = figure.subplots(3)
    extent = (0, attention.shape[1], int(positions[-1]), int(positions[0]))

    shades = attention.clamp(min=1e-6).log10().numpy()
    image = truth.imshow(shades, "Blues", aspect="auto", extent=extent)
    figure.colorbar(image, label="log10 of attention")
    truth.set_title(f"True attention: layer {middle}, KV head 0")
    marks = torch.zeros_like(attention).scatter(1, chosen, 1.0).numpy()
    selection.imshow(marks, "Greys", aspect="auto", extent=extent)
    selection.set_title(f"The {chosen.shape[1]} keys that lightning_indexer keeps for each query")
    for axes in (truth, selection):
        axes.set(xlabel="key position", ylabel="query position")

    for name, mass in masses.items():
        by_layer.plot(mass.numpy(), marker=".", label=name)
    by_layer.set(title="Attention mass kept", xlabel="layer", ylim=(0, 1.02))
    by_layer.legend(loc="upper left", bbox_to_anchor=(0, -0.18), ncols=4, frameon=False)
    return figure


@torch.inference_mode()
def main() -> None:
    parser = common.parser_for(__doc__)
    parser.add_argument(
        "--png",
        type=Path,
        metavar="FILE",
        default=Path("selection.png"),
        help="the picture to write (default: %(default)s)",
    )
    options = parser.parse_args()
    if options.png.is_dir() or not options.png.parent.is_dir():
        parser.error(f"--png: expected a file in an existing folder, got {options.png}")

    model, token_ids = common.load(options, MOST_TOKENS)
    tokens = len(token_ids)
    positions = torch.linspace(tokens // 2, tokens - 1, QUERIES).long()
    layers = measure_model(model, token_ids, positions)
    if not layers:
        sys.exit(f"--model: expected one that uses AttentionInterface, got {options.model}")

    masses = mass_kept(layers, positions)
    print(f"Back end: {npu_ops.describe_backend('lightning_indexer')}")
    print(f"Attention mass kept by {tokens // KEEP_ONE_IN} of {tokens} tokens, over all layers:")
    for name, mass in masses.items():
        print(f"  {name:<32}{mass.mean():.3f}")
    start = token_ids[:SPARSE_TOKENS]
    dense, sparse = (
        late_perplexity(model, start, each) for each in (sdpa_attention_forward, attend_sparsely)
    )
    print(f"Perplexity with {len(start) // SPARSE_ONE_IN} of {len(start)} tokens in every layer:")
    print(f"  {'dense':<32}{dense:.3f}\n  {'sparse_attention':<32}{sparse:.3f}")
    draw(layers, masses, positions).savefig(options.png, format="png")
    print(f"The selection is drawn in {options.png}.\n\n" + __doc__.partition("\n\n")[2], end="")


if __name__ == "__main__":
    main()
