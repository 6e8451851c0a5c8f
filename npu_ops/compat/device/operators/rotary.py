"""The two operators for rotary position embeddings."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.constraints import Sizes
from npu_ops.compat.device.operators.arguments import (
    FLOATS,
    HALVES,
    chip_name,
    expect,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import interleaved_rope, product, rope
from npu_ops.compat.device.operators.declaration import operator


@operator(
    """npu::npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half',
    Tensor? rotate=None) -> Tensor""",
    modes="The `half` and `interleave` modes, and a `rotate` matrix.",
    missing="A5's other modes.",
    source="op-plugin's page and binding.",
)
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None
) -> Tensor:
    on_a5 = chip_name() == "A5"
    if on_a5 and rotary_mode in ("quarter", "interleave-half"):
        not_emulated(f"rotary_mode={rotary_mode!r}")
    one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    one_of("input", input.dtype, FLOATS)
    checks.check_size("input", input.ndim, 3, 4, "dimensions")
    width = input.shape[-1]
    one_of("input's channels", width, Sizes(1024 if on_a5 else 896, step=2))
    expect("r1", r1, (*"BNS"[: input.ndim - 1], width), FLOATS)
    if any(size not in (1, whole) for size, whole in zip(r1.shape, input.shape, strict=True)):
        checks.refuse("r1", f"a shape that broadcasts to {list(input.shape)}", list(r1.shape))
    expect("r2", r2, r1.shape, FLOATS)

    cos, sin = r1.to(input.dtype).float(), r2.to(input.dtype).float()
    if rotate is not None:
        turned = product(input, expect("rotate", rotate, (width, width), FLOATS))
    elif rotary_mode == "interleave":
        turned = torch.stack([-input[..., 1::2], input[..., 0::2]], -1).flatten(-2)
    else:
        return rope(input, cos, sin).to(input.dtype).contiguous()
    return (input * cos + turned * sin).to(input.dtype).contiguous()


@operator(
    "npu::npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    modes="It rotates neighbouring channels, and leaves the even ones before the odd ones.",
    source="op-plugin's page.",
)
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    expect("x", x, ("B", "N", "S", 64), HALVES)
    expect_angles(x, cos, sin)
    return interleaved_rope(x, cos, sin).to(x.dtype).contiguous()


def expect_angles(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """For x [B, N, S, ...]: one row of angles for each token, or for each batch entry."""
    expect("cos", cos, (x.shape[0], 1, "S", 64), (x.dtype,))
    one_of("cos's positions", cos.shape[2], (1, x.shape[2]))
    expect("sin", sin, cos.shape, (x.dtype,))
