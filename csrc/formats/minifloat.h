// Conversions between fp32 and the narrow formats.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

// A float format whose smallest normal number has the fp32 exponent field LeastExponent.
template <int MantissaBits, int LeastExponent>
struct Minifloat {
  // Rounds to nearest even, subnormals included, and leaves code + kOffset in the low bits. The
  // size is added to a power of two whose last place is the format's step.
  static NPU_OPS_INLINE U32 round(F32 size) {
    constexpr int kDropped = 23 - MantissaBits;
    const I32 power = larger((I32)size & 0x7f800000, splat(int32_t{LeastExponent << 23}));
    const U32 sum = (U32)add_product((F32)power, size, splat(1.0f / (1 << kDropped)));
    return sum + (sum >> kDropped);
  }
  static constexpr uint16_t kOffset = LeastExponent << MantissaBits & 0xffff;
};

template <int MantissaBits, int LeastExponent>
struct Float8Code : Minifloat<MantissaBits, LeastExponent> {
  static constexpr uint16_t kNaN = 0x7f;
  static constexpr bool kRoundsSizes = true;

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
  static constexpr bool kRoundsSizes = false;

  static NPU_OPS_INLINE U32 round(F32 value) { return (U32)(value + 0x1.8p23f); }
  static NPU_OPS_INLINE U16 with_sign(U16 rounded, U16) { return rounded; }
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
