"""Autocast for npu tensors, with the ops that torch_npu lists in csrc/aten/AutoCastOps.cpp."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_ops.compat.device import native, placement, torch_private

_IN_LOW_PRECISION = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cumprod cumsum dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss
    huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d nuclear_norm
    nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod
    prod.dim_int reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax.int softplus
    sum sum.dim_IntList tan triplet_margin_loss
"""
_IN_THE_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
"""
Policy = Callable[[object], torch.dtype]


def register() -> None:
    library = native.library("aten")
    policies: dict[str, Policy] = {
        _IN_LOW_PRECISION: lambda _: torch.get_autocast_dtype("npu"),
        _IN_FLOAT32: lambda _: torch.float32,
        _IN_THE_WIDEST: _widest,
    }
    for names, policy in policies.items():
        for name in names.split():
            library.impl(name, functools.partial(_run, name, policy), "AutocastPrivateUse1")


def _run(name: str, policy: Policy, /, *arguments: Any, **options: Any) -> Any:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    dtype = policy([*arguments, *options.values()])
    with torch_private.no_autocast():
        return op(*_cast(arguments, dtype), **{k: _cast(v, dtype) for k, v in options.items()})


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.device.type == "npu" and tensor.is_floating_point() and tensor.itemsize < 8


def _widest(values: object) -> torch.dtype:
    dtypes = {each.dtype for each in placement.tensors_in(values) if _is_eligible(each)}
    return torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype("npu")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if isinstance(value, Tensor) and _is_eligible(value) else value
