"""The models that `patch` takes, and what it leaves on them."""

import pkgutil
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from npu_ops._core import checks, torch_private
from npu_ops.integrations.transformers.releases import check_release


class Family(NamedTuple):
    """How a type of model differs from DeepSeek-V3.2. Pickles hold the fields by position."""

    interleaved_index_rope: bool = False
    shares_top_k: bool = False  # it takes the layer before's selection, and returns its own
    # These two are named within this package, and imported when a model needs them.
    patch_layers: str = "patching:patch_latent_layers"  # called with (decoder, index_dtype)
    cache: str = "latent_cache:LatentCache"  # called with (decoder)


_FAMILIES = {
    "deepseek_v32": Family(),
    "glm_moe_dsa": Family(interleaved_index_rope=True, shares_top_k=True),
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
    """Return the stack of layers, without any head."""
    outer = unwrapped(model)
    if (kind := outer.config.model_type) not in _FAMILIES:
        got = f"{type(outer).__name__}, of type {kind!r}"
        *others, last = sorted(_FAMILIES)
        checks.refuse("model", f"one of type {', '.join(others)} or {last}", got)
    decoder = unwrapped(outer.base_model)
    if not type(decoder).forward.__module__.startswith("transformers.models."):
        checks.refuse("model", "transformers' own code for it", type(decoder).__module__)
    return decoder


def family_of(decoder: PreTrainedModel) -> Family:
    return _FAMILIES[decoder.config.model_type]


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
