"""RMSNorm, alone and after a residual sum."""

from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import FLOATS, expect, expect_optional, one_of
from npu_ops.compat.device.operators.arithmetic import rms_norm
from npu_ops.compat.device.operators.declaration import A2_A3, operator


def _check(name: str, x: Tensor, gamma: Tensor) -> None:
    one_of(name, x.dtype, FLOATS)
    checks.check_size(name, x.ndim, 1, 8, "dimensions")
    checks.check_size("gamma", gamma.ndim, 1, x.ndim, "dimensions")


@operator(
    "npu::npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    modes="It normalises over gamma's axes, and also returns the reciprocal root.",
    source="op-plugin's page.",
)
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    _check("input", input, gamma)
    expect("gamma", gamma, input.shape[-gamma.ndim :], dict.fromkeys((input.dtype, FLOATS[-1])))
    y, rstd = rms_norm(input, gamma, epsilon)
    return y.to(input.dtype).contiguous(), rstd.contiguous()


@operator(
    """npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)""",
    modes="It returns the normalised sum, the reciprocal root and the sum.",
    source="op-plugin's page.",
)
@operator(
    """_C_ascend::npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None,
    float epsilon=1e-6) -> (Tensor y, Tensor rstd, Tensor x)""",
    chips=A2_A3,
    modes="It is `npu_add_rms_norm`, with `beta` added to the first result.",
    source="vllm-ascend's binding and its callers.",
)
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, beta: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    _check("x1", x1, gamma)
    expect("x2", x2, x1.shape, (x1.dtype,))
    expect("gamma", gamma, x1.shape[-gamma.ndim :], (x1.dtype,))
    expect_optional("beta", beta, gamma.shape, (x1.dtype,))
    total = (x1 + x2).contiguous()
    y, rstd = rms_norm(total, gamma, epsilon)
    return (y if beta is None else y + beta).to(x1.dtype), rstd, total
