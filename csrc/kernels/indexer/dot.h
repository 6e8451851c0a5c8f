// How a dot product is described to kernels/indexer/tile.h, and the fp32 one that every ISA shares.
//
// Keys lie across the lanes and a query head is broadcast, one 32-bit word at a time. A Format
// expands one word of stored channels into the words that its Dot multiplies.
#pragma once

#include "formats/minifloat.h"

namespace npu_ops {
namespace {

// Heads scored together. A packed query holds each word for this many heads side by side.
constexpr int kHeadGroup = 4;

// Defaults for a Dot, which adds:
//   kKeyVectors                    vectors of keys in a tile
//   step<Head>(sums, keys, query)  adds kStepWords words of one head's products with those keys
//   multiply(sum, a, b)            its bare instruction, doing kProducts products in each lane
template <class SumType>
struct PlainDot {
  using Sum = SumType;  // F32, or U32 for integer sums, which may wrap on the way
  static constexpr bool kInteger = __is_same(Sum, U32);
  static constexpr int kStepWords = 1, kStepKeyWords = 1;  // of a head, and of a key
  // With more, GCC shuffles the sums of AVX-512 and NEON between registers.
  static constexpr int kUnrolledSteps = 1;
  // Set when a step also adds a term of the key alone (key_excess) or the query alone
  // (query_excess), which is then summed once and taken off.
  static constexpr bool kKeyExcess = false;
  static constexpr bool kQueryExcess = false;
};

struct FloatDot : PlainDot<F32> {
  static constexpr int kKeyVectors = kFloatKeyVectors;
  static constexpr int kProducts = 1;

  template <int Head>
  static NPU_OPS_INLINE void step(F32* sums, const U32* keys, const uint32_t* query) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) {
      sums[v] = add_product_of_head<Head>(sums[v], (F32)keys[v], query);
    }
  }
  static NPU_OPS_INLINE F32 multiply(F32 sum, U32 a, U32 b) {
    return add_product(sum, (F32)a, (F32)b);
  }
};

// For a Dot that multiplies the stored words as they are.
template <class DotType, int ItemBytes>
struct StoredFormat {
  using Dot = DotType;
  static constexpr int kItemBytes = ItemBytes;
  static constexpr int kWords = 1;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = stored;
  }
};

// The even channels, then the odd ones, as pairs of int16.
template <class DotType>
struct Int8AsInt16Format {
  using Dot = DotType;
  static constexpr int kItemBytes = 1;
  static constexpr int kWords = 2;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = (U32)((I16)((U16)stored << 8) >> 8);
    words[1] = (U32)((I16)stored >> 8);
  }
};

using Float32Format = StoredFormat<FloatDot, 4>;

struct Float16Format {
  using Dot = FloatDot;
  static constexpr int kItemBytes = 2;
  static constexpr int kWords = 2;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    F32 low, high;
    split_halves(stored, low, high);
    words[0] = (U32)low;
    words[1] = (U32)high;
  }
};

struct BFloat16Format {
  using Dot = FloatDot;
  static constexpr int kItemBytes = 2;
  static constexpr int kWords = 2;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = stored << 16;
    words[1] = stored & 0xffff0000u;
  }
};

// Read as fp16, an e4m3 code is its value / 256. The query takes back both factors, so the keys
// need no multiplication.
struct Float8Format {
  using Dot = FloatDot;
  static constexpr int kItemBytes = 1;
  static constexpr int kWords = 4;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    F32 values[kWords];
    split_halves(high_e4m3_bytes_as_halves((U16)stored << 8), values[0], values[1]);
    split_halves(high_e4m3_bytes_as_halves((U16)stored), values[2], values[3]);
    NPU_OPS_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = (U32)(IsQuery ? values[i] * 65536.0f : values[i]);
  }
};

}  // namespace
}  // namespace npu_ops
