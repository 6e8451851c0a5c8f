"""patch and unpatch."""

from functools import partial
from typing import Any, TypeVar

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from npu_ops import checks
from npu_ops.integrations.transformers import attention, families
from npu_ops.integrations.transformers.latent_cache import LatentCache
from npu_ops.ops.sparse_inputs import CODES

Model = TypeVar("Model", bound=PreTrainedModel)
_FORWARD_ARGUMENTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache",
    "inputs_embeds",
    "use_cache",
)


def patch(model: Model, *, index_dtype: torch.dtype | None = None) -> Model:
    """Run a DeepSeek-V3.2 or GLM model's attention on npu_ops, with the weights that it has.

    The model is changed in place, and from then on keeps its state in a `LatentCache`.

    Args:
        model: Of type `deepseek_v32` or `glm_moe_dsa`. Patching it again changes `index_dtype`.
        index_dtype: torch.int8 or torch.float8_e4m3fn quantises the indexer, which is faster and
            may change tokens. None keeps the model's dtype.

    Raises:
        ParametersInvalid: For another model or dtype, with nothing changed.
    """
    family = families.family_of(model)
    if index_dtype is not None:
        checks.check_dtype("index_dtype", index_dtype, CODES)
    if families.patch_on(model) is None and any(
        "forward" in vars(x) for x in families.attentions_of(model)
    ):
        got = "one whose attention another library has wrapped, as a split device_map does"
        checks.refuse("model", "one with its own attention", got)

    unpatch(model)
    for module in families.attentions_of(model):
        module.forward = partial(attention.forward, module, family, index_dtype)
    hook = model.base_model.register_forward_pre_hook(_supply_cache, with_kwargs=True)
    vars(model.base_model)["_npu_ops_patch"] = families.Patch(index_dtype, hook)
    if isinstance(model, GenerationMixin):
        vars(model)["_prepare_cache_for_generation"] = partial(_prepare_cache, model)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was applied."""
    families.family_of(model)
    if (applied := families.patch_on(model)) is not None:
        applied.hook.remove()
        del vars(model.base_model)["_npu_ops_patch"]
        for module in families.attentions_of(model):
            del module.forward
    vars(model).pop("_prepare_cache_for_generation", None)
    return model


def _supply_cache(
    base: Any, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    """Where the stock model would start a DynamicCache."""
    named = dict(zip(_FORWARD_ARGUMENTS, given, strict=False), **named)
    use_cache = base.config.use_cache if named.get("use_cache") is None else named["use_cache"]
    if use_cache and named.get("cache") is None and named.get("past_key_values") is None:
        named.pop("past_key_values", None)  # its older name
        named["cache"] = LatentCache(base)
    return (), named


def _prepare_cache(model: Any, config: Any, inputs: dict[str, Any], *rest: Any) -> None:
    """Where `generate` would."""
    was_given = inputs.get("cache") is not None
    type(model)._prepare_cache_for_generation(model, config, inputs, *rest)
    plain = type(inputs.get("cache")) is DynamicCache and config.cache_implementation != "offloaded"
    if plain and not was_given and families.patch_on(model) is not None:
        inputs["cache"] = LatentCache(model)
