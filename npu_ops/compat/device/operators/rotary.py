"""The operators for rotary position embeddings."""

from collections.abc import Sequence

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
from npu_ops.compat.device.operators.arithmetic import interleaved_rope, paired_rope, product, rope
from npu_ops.compat.device.operators.declaration import A3_A5, operator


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
        rotated = product(input, expect("rotate", rotate, (width, width), FLOATS))
        return (input * cos + rotated * sin).to(input.dtype).contiguous()
    rotated = (paired_rope if rotary_mode == "interleave" else rope)(input, cos, sin)
    return rotated.to(input.dtype).contiguous()


@operator(
    """_C_ascend::inplace_partial_rotary_mul(Tensor(a!) x, Tensor r1, Tensor r2, str rotary_mode,
    int[] partial_slice) -> ()""",
    modes="""It rotates neighbouring channels within `partial_slice`, by angles that are float32 or
    of the input's dtype.""",
    missing="A5's modes other than `interleave`.",
    source="vllm-ascend's binding, tiling and caller.",
)
@operator(
    """custom::inplace_partial_rotary_mul(Tensor(a!) x, Tensor r1, Tensor r2, *, str rotary_mode,
    int[2] partial_slice) -> ()""",
    chips=A3_A5,
    modes="It is the `_C_ascend` operator.",
    missing="The same as for that.",
    source="cann-recipes-infer's binding and page.",
)
def inplace_partial_rotary_mul(
    x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, partial_slice: Sequence[int]
) -> None:
    if chip_name() == "A5" and rotary_mode in ("half", "quarter", "interleave-half"):
        not_emulated(f"rotary_mode={rotary_mode!r}")
    one_of("rotary_mode", rotary_mode, ("interleave",))
    batch, tokens, _, width = expect("x", x, ("B", "S", "N", "D"), FLOATS).shape
    one_of("x's channels", width, Sizes(1024, step=2))
    checks.check_size("partial_slice", len(partial_slice), 2, 2, "numbers")
    start, end = partial_slice
    if not 0 <= start < end <= width or (end - start) % 2:
        checks.refuse("partial_slice", f"an even part of {width} channels", list(partial_slice))
    expect("r1", r1, (batch, "S", 1, end - start), dict.fromkeys((x.dtype, torch.float32)))
    one_of("r1's positions", r1.shape[1], (1, tokens))
    expect("r2", r2, r1.shape, (r1.dtype,))
    x[..., start:end] = paired_rope(x[..., start:end], r1, r2)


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
