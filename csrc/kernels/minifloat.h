// Conversions between fp32 and the narrow formats. Encoders take sizes: the caller adds the sign.
#pragma once

#include "kernels/vector.h"

namespace npu_ops {
namespace {

// A float format whose smallest normal number has the fp32 exponent field LeastExponent.
template <int MantissaBits, int LeastExponent>
struct Minifloat {
  // Rounds to nearest even, subnormals included, and leaves code + kOffset in the low bits. The
  // size is added to a number whose last place is the format's step, and whose low bits already
  // hold the exponent.
  static NPU_OPS_INLINE U32 round(F32 size) {
    const I32 exponent = larger((I32)size >> 23, splat(int32_t{LeastExponent}));
    const U32 base = (U32)exponent << 23 | (U32)exponent << MantissaBits;
    return (U32)add_product((F32)base, size, splat(1.0f / (1 << (23 - MantissaBits))));
  }
  static constexpr uint16_t kOffset = LeastExponent << MantissaBits & 0xffff;
};

template <int MantissaBits, int LeastExponent>
struct Float8Code : Minifloat<MantissaBits, LeastExponent> {
  static constexpr uint16_t kNaN = 0x7f;

  // `signs` has each sign in its top bit. Only the low bytes of the result count.
  static NPU_OPS_INLINE U16 with_sign(U16 rounded, U16 signs) {
    return (rounded - Float8Code::kOffset) | (signs >> 8 & 0x80);
  }
};

// An e4m3 code, moved into fp16's fields, reads as its value / 256, subnormals included.
NPU_OPS_INLINE U32 high_e4m3_bytes_as_halves(U16 codes) {
  const U16 halves = (U16)((I16)codes >> 1) & 0xbf80;
  // Only the NaN code carries into the exponent's top bit, which makes it fp16's NaN.
  return (U32)(halves | ((halves + 0x80) & 0x4000));
}

NPU_OPS_INLINE F32 from_low_halves(U32 halves) {
  F32 low, high;
  split_halves(halves, low, high);
  return low;
}

struct E4M3Code : Float8Code<3, 127 - 6> {
  static constexpr float kLargest = 448;
  static NPU_OPS_INLINE F32 value(I32 code) {
    return from_low_halves(high_e4m3_bytes_as_halves((U16)code << 8)) * 256.0f;
  }
};

struct E5M2Code : Float8Code<2, 127 - 14> {
  static constexpr float kLargest = 57344;
  static NPU_OPS_INLINE F32 value(I32 code) { return from_low_halves((U32)code << 8); }
};

struct Int8Code {
  static constexpr float kLargest = 127;
  static constexpr uint16_t kNaN = 0;

  static NPU_OPS_INLINE U32 round(F32 size) { return (U32)(size + 0x1p23f); }
  static NPU_OPS_INLINE U16 with_sign(U16 rounded, U16 signs) {
    const U16 negative = (U16)((I16)signs >> 15);
    return (rounded ^ negative) - negative;
  }
  static NPU_OPS_INLINE F32 value(I32 code) { return __builtin_convertvector(code, F32); }
};

// Calls visit(Code{}) for an 8-bit dtype.
template <class Visit>
NPU_OPS_INLINE void with_code(DType dtype, Visit visit) {
  if (dtype == DType::kInt8) return visit(Int8Code{});
  if (dtype == DType::kFloat8) return visit(E4M3Code{});
  return visit(E5M2Code{});
}

// The next two round to nearest even, into each lane's low half.

NPU_OPS_INLINE U32 to_float16(F32 value) {
  using Half = Minifloat<10, 127 - 14>;
  const F32 size = (F32)((U32)value & 0x7fffffff);
  const U32 code = (Half::round(size < 65536.0f ? size : splat(65536.0f)) - Half::kOffset) & 0x7fff;
  return value == value ? code | ((U32)value >> 16 & 0x8000) : splat(0x7e00u);
}

NPU_OPS_INLINE U32 to_bfloat16(F32 value) {
  const U32 bits = (U32)value;
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : splat(0x7fc0u);
}

}  // namespace
}  // namespace npu_ops
