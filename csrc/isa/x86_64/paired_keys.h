// Exact int8 dot products without VNNI, in 7 operations where vpmaddwd and vpaddd would take 8.
// Include the primitives of AVX2 or AVX-512 first.
#pragma once

#include "kernels/indexer/tile.h"

namespace npu_ops {
namespace {

// Bytes, summed modulo 2^16 in the two halves of a lane. For a negative q,
//   q * k = |q| * ~k + |q|
// which keeps vpmaddubsw from saturating and, unlike negating k, holds for -128.
struct ModularDot : PlainDot<U32> {
  static constexpr int kStepWords = 2;  // the query's sizes, then its signs
  static constexpr bool kQueryExcess = true;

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
    words[1] = (U32)((I8)stored < 0);
    words[0] = (U32)((U8)(stored ^ words[1]) - (U8)words[1]);
  }
};

// Two keys a and b share each lane. WordDot gives dot(a) + 128 * dot(b), and the cheaper
// ByteDot gives dot(b) modulo 2^16. Together they give dot(a) modulo 2^23, which is all of it
// for heads up to kWidest; dot(b) follows.
template <class WordDot, class ByteDot>
class PairedKeyTile {
 public:
  using Dot = WordDot;
  static constexpr int kItemBytes = 1;
  static constexpr int kVectors = 2 * WordDot::kKeyVectors;
  static constexpr int kGroupHeads = kHeadGroup;
  static constexpr int64_t kWidest = (1 << 22) / (128 * 128) - 1;

  static int64_t bytes(const IndexerShape& shape) {
    return 3 * words_per_row<Bytes>(shape.width) * kPairs * kVectorBytes;
  }
  static int64_t group_bytes(int64_t width) { return 2 * head_group_bytes<Words>(width); }
  static void pack_query(const IndexerShape& shape, const QueryRow& query, void* packed) {
    char* const groups = static_cast<char*>(packed);
    const int64_t stride = group_bytes(shape.width);
    pack_head_groups<Words>(shape, query, groups, stride);
    pack_head_groups<ModularQueryFormat>(shape, query, groups + stride / 2, stride);
  }

  PairedKeyTile(void* memory, int64_t width)
      : width_(width),
        b_keys_(static_cast<U32*>(memory)),
        both_keys_(b_keys_ + words_per_row<Bytes>(width) * kPairs),
        end_(both_keys_ + words_per_row<Words>(width) * kPairs) {}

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
            if constexpr (WordDot::kKeyExcess) sum = WordDot::key_excess(sum, even_and_odd);
          });
      excess_[pair] = sum;
    }
  }

  NPU_OPS_INLINE void multiply(const char* group, U32 (*dots)[kVectors]) const {
    U32 both[kHeadGroup][kPairs], b_halves[kHeadGroup][kPairs];
    multiply_keys<WordDot>(both_keys_, end_, excess_, group, both);
    asm("" : "+m"(both));  // out of the registers, which the next loop needs
    multiply_keys<ByteDot>(b_keys_, both_keys_, nullptr, group + group_bytes(width_) / 2, b_halves);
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
  using Words = Int8AsInt16Format<WordDot>;
  using Bytes = StoredFormat<PlainDot<U32>, 1>;
  static constexpr int kPairs = kVectors / 2;

  const int64_t width_;
  U32 *const b_keys_, *const both_keys_, *const end_;  // each as [word][pair]
  U32 excess_[kPairs];
};

}  // namespace
}  // namespace npu_ops
