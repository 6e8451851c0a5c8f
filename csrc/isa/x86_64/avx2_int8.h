// Exact int8 dot products on AVX2, which has no instruction for them. The plain way, vpmaddwd and
// vpaddd, takes 4 operations for 32 products and is bound by the multipliers. These take 3.5.
// The steps are assembly, because compilers reorder them into slower or spilling code.
#pragma once

#include "isa/x86_64/avx2.h"
#include "kernels/indexer/tile.h"

namespace npu_ops {
namespace {

NPU_OPS_INLINE U32 madd_words(U32 a, U32 b) {
  return (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
NPU_OPS_INLINE U16 madd_bytes(U32 unsigned_bytes, U32 signed_bytes) {
  return (U16)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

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

// Bytes, summed modulo 2^16 in the two halves of a lane. For a negative q,
//   q * k = |q| * ~k + |q|
// which keeps vpmaddubsw from saturating and, unlike negating k, holds for -128.
struct ModularDot : PlainDot<U32> {
  static constexpr int kKeyVectors = 2;
  static constexpr int kStepWords = 2;  // the query's sizes, then its signs
  static constexpr int kUnrolledSteps = 2;
  static constexpr bool kQueryExcess = true;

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
  static NPU_OPS_INLINE U32 query_excess(U32 sum, const U32* words) {
    return sum + madd_words((U32)madd_bytes(words[0], words[1]), splat(0x00010001u));
  }
};

struct ModularQueryFormat {
  using Dot = ModularDot;
  static constexpr int kItemBytes = 1;
  static constexpr int kWords = 2;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = (U32)_mm256_abs_epi8((__m256i)stored);
    words[1] = (U32)_mm256_cmpgt_epi8(_mm256_setzero_si256(), (__m256i)stored);
  }
};

// Two keys a and b share each lane. WinogradDot gives dot(a) + 128 * dot(b), and the cheaper
// ModularDot gives dot(b) modulo 2^16. Together they give dot(a) modulo 2^23, which is all of it
// for heads up to kWidest; dot(b) follows.
class PairedKeyTile {
 public:
  using Dot = WinogradDot;
  static constexpr int kItemBytes = 1;
  static constexpr int kVectors = 4;
  static constexpr int64_t kWidest = (1 << 22) / (128 * 128) - 1;

  static int64_t bytes(const IndexerShape& shape) {
    return 3 * words_per_row<Bytes>(shape.width) * kPairs * kVectorBytes;
  }
  static int64_t group_bytes(int64_t width) { return 2 * head_group_bytes<WinogradFormat>(width); }
  static void pack_query(const IndexerShape& shape, const QueryRow& query, void* packed) {
    char* const groups = static_cast<char*>(packed);
    const int64_t stride = group_bytes(shape.width);
    pack_head_groups<WinogradFormat>(shape, query, groups, stride);
    pack_head_groups<ModularQueryFormat>(shape, query, groups + stride / 2, stride);
  }

  PairedKeyTile(void* memory, int64_t width)
      : width_(width),
        b_keys_(static_cast<U32*>(memory)),
        both_keys_(b_keys_ + words_per_row<Bytes>(width) * kPairs),
        end_(both_keys_ + words_per_row<WinogradFormat>(width) * kPairs) {}

  void pack(const char* const* keys, int64_t channel_stride) {
    for (int pair = 0; pair < kPairs; ++pair) {
      U32 *const b_column = b_keys_ + pair, *const both_column = both_keys_ + pair;
      for_each_step<Bytes, false>(
          keys + (2 * pair + 1) * kLanes, width_, channel_stride,
          [&](int64_t index, const U32* b) { b_column[index * kPairs] = *b; });
      U32 sum{};
      for_each_step<Bytes, false>(
          keys + 2 * pair * kLanes, width_, channel_stride, [&](int64_t index, const U32* a) {
            const U32 b = b_column[index * kPairs];
            const U32 even_and_odd[] = {
                (U32)(madd_bytes(splat(0x00010001u), *a) + madd_bytes(splat(0x00800080u), b)),
                (U32)((U16)((I16)*a >> 8) + madd_bytes(splat(0x80008000u), b))};
            both_column[2 * index * kPairs] = even_and_odd[0];
            both_column[(2 * index + 1) * kPairs] = even_and_odd[1];
            sum = WinogradDot::key_excess(sum, even_and_odd);
          });
      excess_[pair] = sum;
    }
  }

  NPU_OPS_INLINE void multiply(const char* group, U32 (*dots)[kVectors]) const {
    U32 both[kHeadGroup][kPairs], b_halves[kHeadGroup][kPairs];
    multiply_keys<WinogradDot>(both_keys_, end_, excess_, group, both);
    asm("" : "+m"(both));  // out of the registers, which the next loop needs
    multiply_keys<ModularDot>(b_keys_, both_keys_, nullptr, group + group_bytes(width_) / 2,
                              b_halves);
    NPU_OPS_UNROLL
    for (int head = 0; head < kHeadGroup; ++head) {
      NPU_OPS_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const U32 a_low = both[head][pair] - madd_words(b_halves[head][pair], splat(0x00800080u));
        const I32 a = (I32)(a_low << 9) >> 9;
        dots[head][2 * pair] = (U32)a;
        dots[head][2 * pair + 1] = (U32)(((I32)both[head][pair] - a) >> 7);
      }
    }
  }

 private:
  using Bytes = StoredFormat<PlainDot<U32>, 1>;
  static constexpr int kPairs = kVectors / 2;

  const int64_t width_;
  U32 *const b_keys_, *const both_keys_, *const end_;  // each as [word][pair]
  U32 excess_[kPairs];
};

}  // namespace
}  // namespace npu_ops
