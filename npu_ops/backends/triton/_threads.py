"""Warp votes and scattered shared memory, which Gluon lacks, as single PTX instructions.

Every thread computes its own copy of a scalar. A kernel built on these has only scalars, which
differ from thread to thread as in CUDA. It must store with `store`, since Triton's own lets only
one thread write a scalar. Import this only where `runtime.has_gluon` holds.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.views import Value

WARP = gl.constexpr(32)


@gluon.jit
def _ptx(CODE: gl.constexpr, KINDS: gl.constexpr, operands: Value) -> Value:
    return gl.inline_asm_elementwise(CODE, "=r" + KINDS, operands, gl.int32, False, 1)


@gluon.jit
def _ptx_if(mask: Value, CODE: gl.constexpr, KINDS: gl.constexpr, operands: Value) -> None:
    """The operands are $2 and on."""
    guarded: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p " + CODE + " } // $0"
    _ptx(guarded, ",r" + KINDS, (gl.cast(mask, gl.int32),) + operands)  # noqa: RUF005


@gluon.jit
def index() -> Value:
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)
    return thread & 1023  # so that the compiler divides it by shifting


@gluon.jit
def warp() -> Value:
    """The shuffle shows the assembler that a branch on it never divides a warp."""
    code: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return _ptx(code, ",r", (index() // WARP,)) & 31


@gluon.jit
def lane() -> Value:
    return index() % WARP


@gluon.jit
def place_in_cluster() -> Value:
    return _ptx("mov.u32 $0, %cluster_ctarank;", "", ())


@gluon.jit
def cluster_barrier(ORDER: gl.constexpr) -> None:
    """ORDER is "release" to hand over what was written, or else "relaxed"."""
    _ptx("barrier.cluster.arrive." + ORDER + "; barrier.cluster.wait; // $0", "", ())


@gluon.jit
def warp_barrier() -> None:
    _ptx("bar.warp.sync -1; // $0", "", ())


@gluon.jit
def ballot(mask: Value) -> Value:
    """Bit i is lane i's mask."""
    code: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return _ptx(code, ",r", (mask.to(gl.int32),))


@gluon.jit
def warp_sum(x: Value) -> Value:
    return _ptx("redux.sync.add.s32 $0, $1, -1;", ",r", (x,))


@gluon.jit
def sum_of_earlier_lanes(x: Value) -> Value:
    code: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 y; shfl.sync.up.b32 y|p, $1, $2, 0, -1; selp.b32 $0, y, 0, p; }"
    )
    total = x
    for step in gl.static_range(5):
        total += _ptx(code, ",r,r", (total, gl.cast(1 << step, gl.int32)))
    return total - x


@gluon.jit
def count_bits(bits: Value) -> Value:
    return _ptx("popc.b32 $0, $1;", ",r", (bits,))


@gluon.jit
def highest_bit(bits: Value) -> Value:
    return _ptx("bfind.u32 $0, $1;", ",r", (bits,))


@gluon.jit
def store(address: Value, x: Value, mask: Value) -> None:
    """To global memory."""
    dtype: gl.constexpr = address.dtype.element_ty
    if dtype == gl.int64:
        _ptx_if(mask, "st.global.b64 [$2], $3;", ",l,l", (address, gl.cast(x, dtype)))
    else:
        word = gl.cast(x, dtype).to(gl.int32, bitcast=True)
        _ptx_if(mask, "st.global.b32 [$2], $3;", ",l,r", (address, word))


@gluon.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@gluon.jit
def shared_words(COUNT: gl.constexpr) -> Value:
    """Return the address of a new array. A kernel's arrays may take 48 KiB in all."""
    return _ptx(_declaration(COUNT), "", ())


@gluon.jit
def read(array: Value, i: Value) -> Value:
    return _ptx("ld.shared.b32 $0, [$1];", ",r", (array + 4 * i,))


@gluon.jit
def write(array: Value, i: Value, word: Value, mask: Value = True) -> None:
    _ptx_if(mask, "st.shared.b32 [$2], $3;", ",r,r", (array + 4 * i, gl.cast(word, gl.int32)))


@gluon.jit
def write_four(
    array: Value, i: Value, words: Value, mask: Value, TO_FIRST: gl.constexpr = False
) -> None:
    """With TO_FIRST, to the array of the cluster's first program."""
    space: gl.constexpr = "cluster" if TO_FIRST and gl.num_ctas() > 1 else "cta"
    if space == "cluster":
        array = _ptx("mapa.shared::cluster.u32 $0, $1, 0;", ",r", (array,))
    code: gl.constexpr = "st.shared::" + space + ".v4.b32 [$2], {$3, $4, $5, $6};"
    _ptx_if(mask, code, ",r,r,r,r,r", (array + 4 * i,) + words)  # noqa: RUF005


@gluon.jit
def increment(array: Value, i: Value) -> None:
    _ptx("red.shared.add.u32 [$1], 1; // $0", ",r", (array + 4 * i,))
