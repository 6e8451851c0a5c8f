"""Converts keys and queries to what Hopper's tensor cores multiply, for _hopper.py.

A thread converts 32 neighbouring channels of a key, which in MXFP4 are one group. Keys and queries
have their channels reordered alike, so that those are the channels which the thread must multiply.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.microscaling import WORDS_A_GROUP, scale_in_word, unscaled_mxfp4
from npu_ops.backends.triton.views import Value

KEY_LANES, KEY_WARPS = [[1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]  # as in a product's result
_BYTES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8], [0, 16], [8, 0]],
        [[0, 32], [0, 64], *KEY_LANES],
        KEY_WARPS,
        [],
        [64, 128],
    )
)
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 4], [0, 8], *KEY_LANES], KEY_WARPS, [], [64, 16]
    )
)
# Looks up eight codes' sizes in a table of two words, and adds their signs.
_TO_FP8 = gl.constexpr(
    "{ .reg .b32 sizes, moved, x, signs; and.b32 sizes, $2, 0x77777777; mul.lo.u32 moved, $2, 16;"
    "prmt.b32 x, $3, $4, sizes; prmt.b32 signs, moved, $2, 0xD9C8;"
    "lop3.b32 $0, x, signs, 0x80808080, 0xF8; shr.u32 sizes, sizes, 16;"
    "prmt.b32 x, $3, $4, sizes; prmt.b32 signs, moved, $2, 0xFBEA;"
    "lop3.b32 $1, x, signs, 0x80808080, 0xF8; }"
)
FP8_GAIN = gl.constexpr(2.0**13)  # of the group with the largest scale, in the table below


@gluon.jit
def _reordered(rows: Value) -> Value:
    a_word: gl.constexpr = 32 // rows.dtype.primitive_bitwidth
    words = gl.reshape(rows, [rows.shape[0], 4, 32 // a_word, a_word])
    return gl.reshape(gl.permute(words, (0, 2, 1, 3)), rows.shape)


@gluon.jit
def _mxfp4_as_bfloat16(words: Value, scales: Value) -> Value:
    """`microscaling.widened_mxfp4`, with the layouts that Gluon needs."""
    values = unscaled_mxfp4(words)
    scales = gl.convert_layout(scales, gl.SliceLayout(2, values.type.layout), assert_trivial=True)
    return gl.reshape(values * scales.to(gl.bfloat16)[:, :, None], [words.shape[0], 128])


@gluon.jit
def _mxfp4_as_fp8(words: Value, below: Value) -> Value:
    """To e5m2, relative to the row's largest scale, which each word's is 2 ** `below` less than.

    That is exact down to 2 ** -26, and a smaller scale counts as that one.
    """
    below = gl.minimum(below, 26)
    table = 0x72706C00 - below * 0x04040400, 0x7A787674 - below * 0x04040404
    halves = gl.inline_asm_elementwise(
        _TO_FP8, "=&r,=&r,r,r,r", [words, table[0], table[1]], (gl.int32, gl.int32), True, 1
    )
    x = gl.join(halves[0], halves[1])
    even, odd = (
        gl.join(x.to(gl.int8), (x >> 16).to(gl.int8)),
        gl.join((x >> 8).to(gl.int8), (x >> 24).to(gl.int8)),
    )
    return gl.reshape(gl.join(even, odd), [words.shape[0], 128]).to(gl.float8e5, bitcast=True)


@gluon.jit
def converted_queries(loaded: Value, IS_MXFP4: gl.constexpr, FAST: gl.constexpr) -> Value:
    """Return them, and for MXFP4 in fp8 the scale that each one then has."""
    scales = 1.0
    if not IS_MXFP4:
        queries = loaded.to(gl.float16)
    elif FAST:
        bits = loaded[1].to(gl.int32, bitcast=True)
        largest = gl.max(bits, 1)
        queries = _mxfp4_as_fp8(loaded[0], (largest >> 23)[:, None] - (bits >> 23))
        scales = largest.to(gl.float32, bitcast=True)
    else:
        queries = _mxfp4_as_bfloat16(*loaded)
    return _reordered(queries), scales


@gluon.jit
def converted_keys(tile: Value, stored_scales: Value, FAST: gl.constexpr) -> Value:
    """Take both in shared memory. Return the keys, and the scale that each one then has."""
    if tile.dtype != gl.int32:
        keys = tile.load(_BYTES).to(gl.float16)
        scales = stored_scales.load(gl.SliceLayout(1, _WORDS)).to(gl.float32)
    else:
        words, exponents = tile.load(_WORDS), stored_scales.load(gl.SliceLayout(1, _WORDS))
        groups = gl.arange(0, 16, gl.SliceLayout(0, _WORDS))[None, :] // WORDS_A_GROUP
        if FAST:
            pairs = gl.inline_asm_elementwise(
                "max.u16x2 $0, $1, $2;", "=r,r,r", [exponents, exponents << 8], gl.uint32, True, 1
            )
            largest = (gl.maximum(pairs, pairs << 16) >> 24).to(gl.int32)
            own = exponents[:, None] >> 8 * groups & 0xFF
            keys, scales = _mxfp4_as_fp8(words, largest[:, None] - own), scale_in_word(largest, 0)
        else:
            keys = _mxfp4_as_bfloat16(words, scale_in_word(exponents[:, None], groups))
            scales = gl.full(exponents.shape, 1.0, gl.float32, exponents.type.layout)
    return _reordered(keys), scales
