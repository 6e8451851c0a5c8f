"""patch and unpatch: put a transformers model's sparse attention on our ops, and take it off."""

from functools import partial
from typing import Any, TypeVar

import torch
from transformers import DynamicCache

from npu_ops._core import checks
from npu_ops.formats.keys import QUANTISED_DTYPES
from npu_ops.integrations.transformers import attention, families, forwards, indexer, limits

Model = TypeVar("Model", bound=torch.nn.Module)
_FORWARD_ARGUMENTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache",
    "inputs_embeds",
    "use_cache",
)


def patch(model: Model, *, index_dtype: torch.dtype | None = None) -> Model:
    """Run a model's sparse attention on npu_ops, with the weights that it has.

    The model is changed in place, and from then on keeps its state in a `LatentCache`, or if it
    is a DeepSeek-V4 in a `CompressedCache`.

    Args:
        model: Of type `deepseek_v32`, `deepseek_v4`, `glm_moe_dsa`, `axk2`, `hy_v4`, `dots3_note`
            or `mistral_large4`, or a wrapper around one. Patching it again changes `index_dtype`.
        index_dtype: torch.int8 or torch.float8_e4m3fn quantises the indexer, which is faster and
            may change tokens. None keeps the model's dtype. DeepSeek-V4 also takes
            torch.float4_e2m1fn_x2, for MXFP4.

    Raises:
        ParametersInvalid: For another model or dtype, or an attention whose code was replaced,
            with nothing changed.
    """
    decoder = families.decoder_of(model)
    _drop_old_patch(decoder)
    families.imported(families.family_of(decoder).patch_layers)(decoder, index_dtype)
    forwards.replace(decoder, _decode)
    vars(decoder)[families.PATCH] = families.Patch(index_dtype)
    return model


def patch_latent_layers(decoder: Any, index_dtype: torch.dtype | None) -> None:
    """Replace every layer's attention, or raise and replace none."""
    if index_dtype is not None:
        checks.check_dtype("index_dtype", index_dtype, QUANTISED_DTYPES)
    family, attentions = families.family_of(decoder), families.attentions_of(decoder)
    for module in attentions:
        limits.check_replaceable(module)

    for module in attentions:
        forwards.replace(module, partial(_attend, family, index_dtype))
        if module.indexer is not None:
            forwards.replace(module.indexer, partial(indexer.forward, family))


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was applied."""
    decoder = families.decoder_of(model)
    _drop_old_patch(decoder)
    vars(decoder).pop(families.PATCH, None)
    for module in decoder.modules():
        forwards.restore(module)
    return model


def _attend(
    family: families.Family, index_dtype: torch.dtype | None, module: Any, *given: Any, **named: Any
) -> Any:
    if family.shares_latents and given:  # its arguments come in an order of their own
        given, named = (), forwards.by_name(module, given) | named
    return attention.forward(module, family, index_dtype, *given, **named)


def _decode(decoder: Any, *given: Any, **named: Any) -> Any:
    return _decode_of(decoder)(decoder, **_supply_cache(decoder, given, named)[1])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _decode_of(decoder: Any) -> Any:
    return families.imported(families.family_of(decoder).decode)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _supply_cache(
    decoder: Any, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    named = dict(zip(_FORWARD_ARGUMENTS, given, strict=False), **named)
    old_name = named.pop("past_key_values", None)
    cache = old_name if named.get("cache") is None else named["cache"]
    use_cache = decoder.config.use_cache if named.get("use_cache") is None else named["use_cache"]
    if cache is None and use_cache:
        cache = _new_cache(decoder)
    elif type(cache) is DynamicCache and not cache.offloading and not cache.get_seq_length():
        # `generate` and its like start one of these, and go on using that very object.
        fresh = _new_cache(decoder)
        cache.__class__, cache.__dict__ = type(fresh), vars(fresh)
    return (), named | {"cache": cache}


def _new_cache(decoder: Any) -> Any:
    return families.imported(families.family_of(decoder).cache)(decoder)


# An old pickle of a patched model has `_supply_cache` as a hook, `attention.forward` on each
# attention, and `_prepare_cache` on the model.


def _prepare_cache(model: Any, *arguments: Any) -> None:
    type(model)._prepare_cache_for_generation(model, *arguments)


def _drop_old_patch(decoder: Any) -> None:
    if (applied := families.patch_on(decoder)) is not None and applied.hook is not None:
        applied.hook.remove()
        del vars(decoder)[families.PATCH]
        for module in families.attentions_of(decoder):
            del module.forward
