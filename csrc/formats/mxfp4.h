// MXFP4: e2m1 values, two in a byte, with a power-of-two scale for each 32 of them.
#pragma once

#include "formats/minifloat.h"
#include "kernels/common/widen.h"

namespace npu_ops {
namespace {

constexpr int kGroupBytes = kMxfp4Group / 2;
// Twice an e2m1 value is a whole number of at most 12, so int8 holds it shifted by up to 3 bits.
constexpr int kMostShift = 3;
// Beyond these scales, a product of two factors could leave fp32's range.
constexpr int kLeastExponent = 127 - 40, kGreatestExponent = 127 + 40;

struct DoubledValues {
  int8_t by_shift[kMostShift + 1][16] = {};
  constexpr DoubledValues() {
    constexpr int8_t kSizes[] = {0, 1, 2, 3, 4, 6, 8, 12};
    for (int shift = 0; shift <= kMostShift; ++shift) {
      for (int code = 0; code < 16; ++code)
        by_shift[shift][code] = (kSizes[code % 8] << shift) * (code < 8 ? 1 : -1);
    }
  }
};
constexpr DoubledValues kDoubled;

NPU_OPS_INLINE U32 to_e2m1(F32 value) {
  using Code = Minifloat<1, 127>;
  const F32 size = (F32)((U32)value & 0x7fffffff);
  const U32 code = (Code::round(size < 6.0f ? size : splat(6.0f)) - Code::kOffset) & 7;
  return value == value ? code | ((U32)value >> 28 & 8) : U32{};
}

void encode_mxfp4(const float* values, int64_t groups, char* out, float* scales) {
  typedef uint8_t Packed __attribute__((vector_size(kLanes)));
  for (int64_t group = 0; group < groups; ++group, values += kMxfp4Group) {
    I32 sizes = (I32)splat(6 * 0x1p-126f);
    for (int i = 0; i < kMxfp4Group; i += kLanes) {
      const I32 size = load<I32>(values + i) & 0x7fffffff;
      sizes = larger(sizes, size < 0x7f800000 ? size : I32{});
    }
    const int32_t amax = largest_lane(sizes);
    const float least_scale = load<float>(&amax) * (1.0f / 6);
    const uint32_t scale = (load<uint32_t>(&least_scale) + 0x7fffff) & 0x7f800000;
    store(scales + group, scale);
    const F32 reciprocal = (F32)splat((254u << 23) - scale);
    for (int i = 0; i < kMxfp4Group; i += 2 * kLanes, out += kLanes) {
      const U32 pairs = (U32)low_halves(to_e2m1(load<F32>(values + i) * reciprocal),
                                        to_e2m1(load<F32>(values + i + kLanes) * reciprocal));
      store(out, __builtin_convertvector(pairs | pairs >> 12, Packed));
    }
  }
}

class Mxfp4Row {
 public:
  Mxfp4Row(const Mxfp4Rows& rows, int64_t index)
      : rows_(rows),
        values_(rows.values + index * rows.row_stride),
        scales_(rows.scales + index * rows.scale_row_stride) {}

  NPU_OPS_INLINE int exponent(int64_t group) const {
    return static_cast<uint8_t>(scales_[group * rows_.scale_stride]);
  }
  NPU_OPS_INLINE Bytes16 codes(int64_t group) const {
    if (rows_.byte_stride == 1) return load<Bytes16>(values_ + group * kGroupBytes);
    uint8_t bytes[kGroupBytes];
    for (int i = 0; i < kGroupBytes; ++i)
      bytes[i] = values_[(group * kGroupBytes + i) * rows_.byte_stride];
    return load<Bytes16>(bytes);
  }
  // Writes a group's doubled values, shifted left.
  NPU_OPS_INLINE void expand(int64_t group, int shift, char* out) const {
    const Bytes16 table = load<Bytes16>(kDoubled.by_shift[shift]), pairs = codes(group);
    store(out, look_up_bytes(table, pairs & 15));
    store(out + kGroupBytes, look_up_bytes(table, pairs >> 4));
  }

  // The least exponent, or 0 if int8 cannot hold the row.
  template <bool SkipZeros>
  NPU_OPS_INLINE int base_exponent() const {
    int least = kGreatestExponent, greatest = 0;
    for (int64_t group = 0; group < rows_.groups; ++group) {
      const int power = exponent(group);
      if (SkipZeros && power != 255 && is_zero(group)) continue;
      least = power < least ? power : least;
      greatest = power > greatest ? power : greatest;
    }
    return least >= kLeastExponent && greatest <= least + kMostShift ? least : 0;
  }

 private:
  bool is_zero(int64_t group) const {
    const Bytes16 sizes = codes(group) & 0x77;
    const char* const halves = reinterpret_cast<const char*>(&sizes);
    return (load<uint64_t>(halves) | load<uint64_t>(halves + 8)) == 0;
  }

  const Mxfp4Rows& rows_;
  const char *const values_, *const scales_;
};

NPU_OPS_INLINE int64_t expand_rows(const Mxfp4Rows& rows, char* out, float* factors) {
  int64_t inexact = 0;
  for (int64_t index = 0; index < rows.count; ++index) {
    const Mxfp4Row row(rows, index);
    int base = row.base_exponent<false>();
    // A group of zeros has the least scale that there is, but fits at any other.
    if (__builtin_expect(base == 0, 0)) base = row.base_exponent<true>();
    inexact += base == 0;
    store(factors + index, base == 0 ? 0 : (base - 1) << 23);
    for (int64_t group = 0; group < rows.groups; ++group, out += kMxfp4Group)
      row.expand(group, (row.exponent(group) - base) & kMostShift, out);
  }
  return inexact;
}

int64_t mxfp4_to_int8(const Mxfp4Rows& given, char* out, float* factors) {
  const Mxfp4Rows rows = given;  // a copy that the stores cannot alias
  // Both calls are the same, but the compiler unrolls the first for the models' usual shape.
  if (rows.groups == 4 && rows.byte_stride == 1 && rows.scale_stride == 1)
    return expand_rows(rows, out, factors);
  return expand_rows(given, out, factors);
}

void mxfp4_to_float(const Mxfp4Rows& rows, float* out) {
  for (int64_t index = 0; index < rows.count; ++index) {
    const Mxfp4Row row(rows, index);
    for (int64_t group = 0; group < rows.groups; ++group) {
      char doubled[kMxfp4Group];
      row.expand(group, 0, doubled);
      const float scale = from_e8m0(row.exponent(group));
      for (int i = 0; i < kMxfp4Group; i += kLanes, out += kLanes)
        store(out, Int8Code::value(load_bytes(doubled + i)) * 0.5f * scale);
    }
  }
}

}  // namespace
}  // namespace npu_ops
