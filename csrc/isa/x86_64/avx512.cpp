// flags: -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
// Every kernel for AVX-512. The later instruction sets replace some of them; see isa/registry.cpp.
#include "isa/x86_64/avx512.h"

#include "isa/x86_64/paired_keys.h"
#include "kernels/table.h"

namespace npu_ops {
namespace {

// Both 512-bit pipes multiply, so Winograd's identity would gain nothing here.
struct WordDot : PlainDot<U32> {
  static constexpr int kKeyVectors = 3;
  static constexpr int kProducts = 2;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) sums[v] += madd_words(keys[v], splat(query[Head]));
  }
  static NPU_OPS_INLINE U32 multiply(U32 a, U32 b, U32) { return madd_words(a, b); }
};

struct ByteDot : ModularDot {
  static constexpr int kKeyVectors = WordDot::kKeyVectors;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    const U32 size = splat(query[Head]), sign = splat(query[kHeadGroup + Head]);
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v)
      sums[v] = (U32)((U16)sums[v] + madd_bytes(size, keys[v] ^ sign));
  }
};

using Int8Tile = PairedKeyTile<WordDot, ByteDot>;
constexpr Scorer kWideInt8 = make_scorer<KeyTile<Int8AsInt16Format<WordDot>>>();

}  // namespace

extern constexpr Kernels kAvx512 =
    make_kernels(make_scorer<Int8Tile>(Int8Tile::kWidest, &kWideInt8));

}  // namespace npu_ops
