"""The models that `patch` takes, and what it leaves on them."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from npu_ops._core import checks, torch_private
from npu_ops.integrations.transformers import projections
from npu_ops.integrations.transformers.releases import check_release


class Family(NamedTuple):
    """How a type of model differs from DeepSeek-V3.2. Pickles hold the fields by position."""

    interleaved_index_rope: bool = False
    shares_top_k: bool = False  # it takes the layer before's selection, and returns its own
    # These three are named within this package, and imported when a model needs them.
    patch_layers: str = "patching:patch_latent_layers"  # called with (decoder, index_dtype)
    cache: str = "latent_cache:LatentCache"  # called with (decoder)
    decode: str = "forwards:original"  # called with (decoder, its arguments by name)
    queries: Callable[..., projections.Queries] = projections.low_rank
    keys: Callable[..., tuple[Tensor, Tensor]] | None = None  # between their norm and their rope
    index_rope_last: bool = False
    has_sinks: bool = False
    has_windows: bool = False  # a layer with no indexer attends to its sliding window, or to all
    shares_latents: bool = False  # some layers read an earlier layer's, and some have no rope
    scales_by_position: bool = False  # both queries do, and the indexer's has an input norm


_FAMILIES = {
    "deepseek_v32": Family(),
    "glm_moe_dsa": Family(interleaved_index_rope=True, shares_top_k=True),
    "deepseek_v4": Family(
        patch_layers="v4.patching:patch_layers",
        cache="v4.cache:CompressedCache",
        decode="v4.patching:decode",
    ),
    "axk2": Family(queries=projections.axk2),
    "dots3_note": Family(
        interleaved_index_rope=True,
        queries=projections.dots3,
        keys=projections.dots3_keys,
        decode="windows:decode",
        has_windows=True,
    ),
    "hy_v4": Family(
        interleaved_index_rope=True,
        shares_top_k=True,
        queries=projections.hy_v4,
        index_rope_last=True,
        has_sinks=True,
    ),
    "mistral_large4": Family(
        interleaved_index_rope=True,
        shares_top_k=True,
        queries=projections.full_rank,
        shares_latents=True,
        scales_by_position=True,
    ),
}
PATCH = "_npu_ops_patch"


class Patch(NamedTuple):
    index_dtype: torch.dtype | None
    hook: RemovableHandle | None = None  # only in old pickles


def unwrapped(model: object) -> PreTrainedModel:
    """Return the transformers model inside wrappers such as peft's and torch.compile's."""
    check_release()
    found = _outermost_models(model) if isinstance(model, torch.nn.Module) else []
    if len(found) != 1:
        got = type(model).__name__ + (f", which holds {len(found)}" if found else "")
        checks.refuse("model", "a transformers model", got)
    return found[0]


def decoder_of(model: object) -> Any:
    """Return the stack of layers, without any head or any encoder of images or sound."""
    outer = unwrapped(model)
    family_of(outer)
    base = unwrapped(outer.base_model)
    decoder = unwrapped(getattr(base, "language_model", base))
    family_of(decoder)
    if not type(decoder).forward.__module__.startswith("transformers.models."):
        checks.refuse("model", "transformers' own code for it", type(decoder).__module__)
    return decoder


def family_of(model: PreTrainedModel) -> Family:
    kind = model.config.model_type
    if (family := _FAMILIES.get(kind.removesuffix("_text"))) is None:
        *others, last = sorted(_FAMILIES)
        got = f"{type(model).__name__}, of type {kind!r}"
        checks.refuse("model", f"one of type {', '.join(others)} or {last}", got)
    return family


def imported(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def attentions_of(decoder: Any) -> list[Any]:
    layers = decoder.layers[: decoder.config.num_hidden_layers]
    return [torch_private.uncompiled(layer.self_attn) for layer in layers]


def patch_on(decoder: PreTrainedModel) -> Patch | None:
    return vars(decoder).get(PATCH)


def patched_decoder(model: object, cache: type) -> tuple[Any, torch.dtype | None]:
    """Return the decoder that a cache of this class is made for, and its index dtype."""
    decoder = decoder_of(model)
    if (applied := patch_on(decoder)) is None:
        checks.refuse("model", "one that `patch` has changed", "one that it has not")
    if not issubclass(cache, wanted := imported(family_of(decoder).cache)):
        got = f"one of type {decoder.config.model_type}, which needs a {wanted.__name__}"
        checks.refuse("model", f"one that keeps its state in a {cache.__name__}", got)
    return decoder, applied.index_dtype


def _outermost_models(module: torch.nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]
