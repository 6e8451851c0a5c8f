"""The models that `patch` takes, and what it leaves on them."""

from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from npu_ops import checks


class Family(NamedTuple):
    interleaved_index_rope: bool
    shares_top_k: bool  # its attention takes the layer before's selection, and returns its own


_FAMILIES = {"deepseek_v32": Family(False, False), "glm_moe_dsa": Family(True, True)}


class Patch(NamedTuple):
    index_dtype: torch.dtype | None
    hook: RemovableHandle


def family_of(model: object) -> Family:
    if not isinstance(model, PreTrainedModel):
        checks.refuse("model", "a transformers model", type(model).__name__)
    kind = model.config.model_type
    if kind not in _FAMILIES:
        checks.refuse(
            "model",
            "one of type " + " or ".join(_FAMILIES),
            f"{type(model).__name__}, of type {kind!r}",
        )
    if not type(model.base_model).__module__.startswith("transformers.models."):
        checks.refuse(
            "model", "transformers' own code for it", f"{type(model.base_model).__module__}"
        )
    return _FAMILIES[kind]


def attentions_of(model: Any) -> list[Any]:
    layers = model.base_model.layers[: model.config.num_hidden_layers]
    return [layer.self_attn for layer in layers]


def patch_on(model: PreTrainedModel) -> Patch | None:
    return vars(model.base_model).get("_npu_ops_patch")
