"""Finds out what an ordinary decoder's layers put in their cache."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from npu_ops._core import checks
from npu_ops.integrations.transformers import attachments

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class Cached(NamedTuple):
    """A layer's keys, or its values."""

    heads: int
    head_dim: int
    device: torch.device


class _Recorder(DynamicCache):
    def __init__(self) -> None:
        super().__init__()
        self.updates: list[tuple[int, Tensor, Tensor]] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *rest: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        self.updates.append((layer_idx, key_states, value_states))
        return super().update(key_states, value_states, layer_idx, *rest, **options)


def cached_by(model: PreTrainedModel) -> list[tuple[Cached, Cached]]:
    """Describe each layer's keys and values. Configs mislead, so the model runs on one token."""
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    if model.config.is_encoder_decoder or not kinds <= _LAYER_TYPES:
        _refuse(model, "which has other state")
    if getattr(config, "kv_lora_rank", None):
        _refuse(model, "which caches latents")
    if getattr(config, "num_kv_shared_layers", None):
        _refuse(model, "whose layers share keys")
    recorder = _Recorder()
    try:
        token = torch.zeros(1, 1, dtype=torch.int64, device=_input_device(model))
        with torch.no_grad():
            model(input_ids=token, cache=recorder, use_cache=True)
    except Exception as error:  # it may need other inputs
        return _from_config(model, config, error)

    updates = sorted(recorder.updates, key=lambda update: update[0])
    layers = [update[0] for update in updates]
    if not layers or layers != list(range(len(layers))):
        _refuse(model, f"which caches in the layers {layers}")
    if any(x.ndim != 4 or x.shape[::2] != (1, 1) for _, *states in updates for x in states):
        _refuse(model, "whose keys are not [batch, heads, tokens, head_dim]")
    return [(_like(key), _like(value)) for _, key, value in updates]


def _like(states: Tensor) -> Cached:
    return Cached(states.shape[1], states.shape[3], states.device)


def _input_device(model: PreTrainedModel) -> torch.device:
    return attachments.device_of(model.get_input_embeddings(), model)


def _from_config(
    model: PreTrainedModel, config: Any, error: Exception
) -> list[tuple[Cached, Cached]]:
    if not hasattr(config, "num_attention_heads"):
        _refuse(model, f"which fails on one token: {error!r}")
    layers = []
    for layer in config.per_layer_config:
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        width = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        layers.append((Cached(heads, width, model.device),) * 2)
    return layers


def _refuse(model: PreTrainedModel, why: str) -> NoReturn:
    expected = "a decoder whose every layer caches plain keys and values"
    checks.refuse("model", expected, f"{type(model).__name__}, {why}")
