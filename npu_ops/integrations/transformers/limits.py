"""What a stock attention can do and a patched one cannot, each with its error."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import find_packed_sequence_indices

from npu_ops._core import checks
from npu_ops.integrations.transformers import attachments

# transformers' own attention functions, which all compute the softmax that we do.
_STOCK_ATTENTIONS = "eager", "sdpa", "flash_attention_", "flex_attention", "kernels-community/flash"


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("npu_ops' attention is for inference: unpatch the model to train it")


def without_backward(out: Tensor, hidden: Tensor, module: torch.nn.Module) -> Tensor:
    """Return the layer's output, such that `backward` raises and does not silently skip it."""
    if torch.is_grad_enabled():
        out = _NoBackward.apply(out, hidden, *module.parameters())  # type: ignore[no-untyped-call]
    return out


def check_replaceable(attention: Any) -> None:
    """Refuse an attention that does something which our forward would leave out."""
    for module in filter(None, [attention, attention.indexer]):
        attachments.check_own_forward(module)
    check_attention_function(attention)


def check_attention_function(module: Any) -> None:
    if not (name := module.config._attn_implementation or "eager").startswith(_STOCK_ATTENTIONS):
        checks.refuse("attn_implementation", "one of transformers' own, which we replace", name)


def check_not_packed(arguments: dict[str, Any]) -> None:
    """Refuse a decoder's arguments if transformers would take them for packed sequences."""
    mask, cache, positions = map(arguments.get, ("attention_mask", "cache", "position_ids"))
    packed = arguments.get("cu_seq_lens_q") is not None
    if mask is None and cache is None and positions is not None:
        packed |= find_packed_sequence_indices(positions) is not None
    if packed:
        checks.refuse("attention_mask", "a padded batch", "packed sequences")


def check_options(module: Any, options: dict[str, Any]) -> None:
    check_attention_function(module)
    if module.training and module.attention_dropout:
        checks.refuse("model", "one in eval mode, since it has attention dropout", "training mode")
    wants_weights = options.get("output_attentions", module.config.output_attentions)
    if wants_weights and module.config._attn_implementation == "eager":  # no other returns them
        checks.refuse("output_attentions", "False, since a patched model keeps no weights", True)
