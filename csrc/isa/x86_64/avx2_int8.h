// Exact int8 dot products on AVX2, which has no instruction for them. The plain way, vpmaddwd and
// vpaddd, takes 4 operations for 32 products and is bound by the multipliers. These take 3.5.
// The steps are assembly, because compilers reorder them into slower or spilling code.
#pragma once

#include "isa/x86_64/avx2.h"
#include "isa/x86_64/paired_keys.h"

namespace npu_ops {
namespace {

// Pairs of int16, summed in 32 bits. Winograd's identity
//   (q0 + k1) * (q1 + k0) = q0 * k0 + q1 * k1  +  q0 * q1  +  k0 * k1
// trades half of the multiplications for additions, which any vector pipe can take. The last two
// terms are summed once for each head and once for each key.
struct WinogradDot : PlainDot<U32> {
  static constexpr int kKeyVectors = 2;
  static constexpr int kStepWords = 2;
  static constexpr int kStepKeyWords = 2;
  static constexpr int kUnrolledSteps = 2;
  static constexpr int kProducts = 2;
  static constexpr bool kKeyExcess = true;
  static constexpr bool kQueryExcess = true;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    U32 q0 = splat(query[Head]), q1 = splat(query[kHeadGroup + Head]), left, right;
    asm("vpaddw %[a1], %[q0], %[left]\n"
        "vpaddw %[a0], %[q1], %[right]\n"
        "vpaddw %[b0], %[q1], %[q1]\n"
        "vpaddw %[b1], %[q0], %[q0]\n"
        "vpmaddwd %[left], %[right], %[left]\n"
        "vpaddd %[left], %[a_sum], %[a_sum]\n"
        "vpmaddwd %[q0], %[q1], %[q0]\n"
        "vpaddd %[q0], %[b_sum], %[b_sum]\n"
        : [a_sum] "+x"(sums[0]), [b_sum] "+x"(sums[1]), [q0] "+x"(q0), [q1] "+x"(q1),
          [left] "=&x"(left), [right] "=&x"(right)
        : [a0] "x"(keys[0]), [b0] "m"(keys[1]), [a1] "x"(keys[2]), [b1] "x"(keys[3]));
  }
  static NPU_OPS_INLINE U32 key_excess(U32 sum, const U32* words) {
    return sum + madd_words(words[0], words[1]);
  }
  static NPU_OPS_INLINE U32 query_excess(U32 sum, const U32* words) {
    return key_excess(sum, words);
  }
  static NPU_OPS_INLINE U32 multiply(U32 a, U32 b, U32) { return madd_words(a, b); }
};
using WinogradFormat = Int8AsInt16Format<WinogradDot>;

struct Avx2ModularDot : ModularDot {
  static constexpr int kKeyVectors = 2;
  static constexpr int kUnrolledSteps = 2;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    U32 size = splat(query[Head]), sign = splat(query[kHeadGroup + Head]), flipped;
    asm("vpxor %[a], %[sign], %[flipped]\n"
        "vpxor %[b], %[sign], %[sign]\n"
        "vpmaddubsw %[flipped], %[size], %[flipped]\n"
        "vpmaddubsw %[sign], %[size], %[sign]\n"
        "vpaddw %[flipped], %[a_sum], %[a_sum]\n"
        "vpaddw %[sign], %[b_sum], %[b_sum]\n"
        : [a_sum] "+x"(sums[0]), [b_sum] "+x"(sums[1]), [sign] "+x"(sign), [flipped] "=&x"(flipped)
        : [a] "x"(keys[0]), [b] "x"(keys[1]), [size] "x"(size));
  }
};

}  // namespace
}  // namespace npu_ops
