"""From a group of 128 channels in the staging area to its values in 16 bits.

DeepSeek-V3.2's rows have a float32 scale for each group. V4's have an e8m0 scale for each half of
one, and their last half group is not quantised.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.attention._hopper.pipeline import GROUP, TILE, channels
from npu_ops.backends.triton.views import Value

# Four lanes a row, so that the stores of dequantised values have no bank conflict.
WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_VALUES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, WORDS))
_WIDEN = (
    "{{ .reg .b16 a, b, c, d; .reg .b32 low, high, w, x, y, z; mov.b32 {{a, b}}, {codes};"
    "cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;"
    "mov.b32 {{a, b}}, low; mov.b32 {{c, d}}, high;"
    "cvt.f32.f16 w, a; cvt.f32.f16 x, b; cvt.f32.f16 y, c; cvt.f32.f16 z, d; {then} }}"
)
_FP8_TO_FLOATS = gl.constexpr(
    _WIDEN.format(codes="$4", then="mov.b32 $0, w; mov.b32 $1, x; mov.b32 $2, y; mov.b32 $3, z;")
)
# An e4m3 value is exact in the upper half of a float32, and a power of two in a bfloat16.
_FP8_TIMES_POWER = gl.constexpr(
    _WIDEN.format(
        codes="$2",
        then="prmt.b32 low, w, x, 0x7632; prmt.b32 high, y, z, 0x7632;"
        "mul.bf16x2 $0, low, $3; mul.bf16x2 $1, high, $3;",
    )
)
# To bfloat16, in both halves of a word. 0 is subnormal, and the fma turns 0xFF into NaN.
_FROM_E8M0 = gl.constexpr(
    "{ .reg .b32 x, zero; mul.lo.u32 x, $1, 0x800080; max.u32 x, x, 0x400040; mov.b32 zero, 0;"
    "fma.rn.bf16x2 $0, x, zero, x; }"
)


@gluon.jit
def load_scales(staged: Value) -> Value:
    """Return four float32 for each row, or its e8m0 bytes as one int64."""
    if staged.dtype == gl.int64:
        scales = (staged.load(_BY_ROW),)
    else:
        even, odd = gl.split(gl.reshape(staged.load(WORDS), [TILE, 2, 2]))
        pairs, scales = (gl.split(even), gl.split(odd)), ()
        for i in gl.static_range(4):
            scales += (gl.convert_layout(pairs[i % 2][i // 2], _BY_ROW, assert_trivial=True),)
    return scales


@gluon.jit
def times_float(words: Value, scale: Value, stored: gl.constexpr, dtype: gl.constexpr) -> Value:
    if stored == gl.int8:  # a float whose last byte is the value plus 128
        values = ()
        for i in gl.static_range(4):
            bits = ((words ^ -0x7F7F7F80) >> 8 * i & 0xFF) | 0x4B000000
            values += (bits.to(gl.float32, bitcast=True) - (2.0**23 + 128),)
    else:
        values = gl.inline_asm_elementwise(
            _FP8_TO_FLOATS,
            "=f,=f,=f,=f,r",
            [words],
            (gl.float32, gl.float32, gl.float32, gl.float32),
            True,
            1,
        )
    scale = scale[:, None]
    even, odd = (
        gl.join(values[0] * scale, values[2] * scale),
        gl.join(values[1] * scale, values[3] * scale),
    )
    return gl.reshape(gl.join(even, odd), [TILE, GROUP]).to(dtype)


@gluon.jit
def _power(exponents: Value, INDEX: gl.constexpr) -> Value:
    exponent = (exponents >> INDEX // 4 * 32).to(gl.int32) >> INDEX % 4 * 8 & 0xFF
    return gl.inline_asm_elementwise(_FROM_E8M0, "=r,r", [exponent], gl.int32, True, 1)[:, None]


@gluon.jit
def times_powers(words: Value, exponents: Value, rope: Value, group: gl.constexpr) -> Value:
    powers = _power(exponents, 2 * group)
    if group < 3:
        is_left = channels(GROUP // 4, WORDS) < GROUP // 8
        powers = gl.where(is_left, powers, _power(exponents, 2 * group + 1))
    pairs = gl.inline_asm_elementwise(
        _FP8_TIMES_POWER, "=r,=r,r,r", [words, powers], (gl.int32, gl.int32), True, 1
    )
    pairs = gl.join(pairs[0], pairs[1])
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    values = gl.reshape(halves, [TILE, 4 * words.shape[1]]).to(gl.bfloat16, bitcast=True)
    if group == 3:
        both = gl.join(gl.convert_layout(values, _VALUES, assert_trivial=True), rope.load(_VALUES))
        values = gl.reshape(gl.permute(both, (0, 2, 1)), [TILE, GROUP])
    return values
