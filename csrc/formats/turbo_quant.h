// TQ3 and TQ4: a block of 32 channels is scaled to unit size, rotated, and rounded to centroids.
#pragma once

#include "formats/minifloat.h"
#include "kernels/common/shuffle.h"

namespace npu_ops {
namespace {

constexpr int kBlockVectors = kBlockChannels / kLanes;
constexpr float kOneOverRoot32 = 0.17677669529663687;
constexpr float kTqSigns[kBlockChannels] = {1,  -1, 1,  -1, 1, 1,  -1, 1,  -1, -1, 1,
                                            -1, 1,  1,  -1, 1, -1, -1, 1,  -1, 1,  -1,
                                            -1, 1,  -1, 1,  1, -1, 1,  -1, -1, 1};

// By Bits - 3. The centroids repeat to fill 16 entries.
constexpr float kTqCentroids[2][16] = {
    {-2.1519, -1.3439, -.7560, -.2451, .2451, .7560, 1.3439, 2.1519,  //
     -2.1519, -1.3439, -.7560, -.2451, .2451, .7560, 1.3439, 2.1519},
    {-2.7326, -2.0690, -1.6180, -1.2562, -.9423, -.6568, -.3880, -.1284,  //
     .1284, .3880, .6568, .9423, 1.2562, 1.6180, 2.0690, 2.7326}};
constexpr float kTqBoundaries[2][16] = {
    {-1.7479, -1.0500, -.5005, 0, .5005, 1.0500, 1.7479},
    {-2.4008, -1.8435, -1.4371, -1.0993, -.7995, -.5224, -.2582, 0,  //
     .2582, .5224, .7995, 1.0993, 1.4371, 1.8435, 2.4008}};

NPU_OPS_INLINE void hadamard_block(F32* block) {
  NPU_OPS_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) block[v] = butterflies_within(block[v]);
  butterflies_between<kBlockVectors>(block);
}

NPU_OPS_INLINE F32 tq_signs(int vector) {
  return load<F32>(kTqSigns + vector * kLanes) * kOneOverRoot32;
}

inline void rotate(float* values, int64_t width, bool back) {
  for (float* const end = values + width; values < end; values += kBlockChannels) {
    F32 block[kBlockVectors];
    std::memcpy(block, values, sizeof block);
    for (int v = 0; !back && v < kBlockVectors; ++v) block[v] *= tq_signs(v);
    hadamard_block(block);
    for (int v = 0; back && v < kBlockVectors; ++v) block[v] *= tq_signs(v);
    std::memcpy(values, block, sizeof block);
  }
}

template <int Bits>
struct TurboQuant {
  static constexpr int kBlockBytes = 2 + 4 * Bits;

  static NPU_OPS_INLINE F32 size(const char* block) {
    typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
    const Halves halves = Halves{} + load<uint16_t>(block);
    return load_halves(reinterpret_cast<const char*>(&halves));
  }

  // Eight indices take Bits bytes. The word that ends with them never leaves the block.
  static NPU_OPS_INLINE F32 centroids(const char* block, int vector) {
    const char* const word = block + 2 + (vector * kLanes / 8 + 1) * Bits - 4;
    U32 words = splat(load<uint32_t>(word));
    if constexpr (kLanes == 16)
      words = lane_numbers() < 8 ? words : splat(load<uint32_t>(word + Bits));
    const I32 place = (lane_numbers() + vector * kLanes % 8) & 7;
    return look_up<1 << Bits>(kTqCentroids[Bits - 3],
                              words >> (U32)(place * Bits + (32 - 8 * Bits)));
  }

  static void decode(const char* block, int64_t blocks, float* out) {
    for (; blocks > 0; --blocks, block += kBlockBytes) {
      F32 values[kBlockVectors];
      NPU_OPS_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) values[v] = centroids(block, v);
      hadamard_block(values);
      for (int v = 0; v < kBlockVectors; ++v, out += kLanes) {
        store(out, values[v] * tq_signs(v) * size(block));
      }
    }
  }

  // Each lane is a block, so the squares are summed in index order at any vector width.
  static bool encode(const float* values, int64_t blocks, char* out) {
    for (int64_t first = 0; first < blocks; first += kLanes) {
      const char* starts[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t block = lesser(first + lane, blocks - 1);
        starts[lane] = reinterpret_cast<const char*>(values + block * kBlockChannels);
      }
      F32 x[kBlockChannels], sizes{};
      for (int i = 0; i < kBlockChannels; i += 4) load_columns(starts, 4 * i, (U32*)x + i);
      for (int i = 0; i < kBlockChannels; ++i) sizes += x[i] * x[i];
      const U32 stored_sizes = to_float16(sizes = root(sizes / float{kBlockChannels}));
      if (largest_lane((I32)stored_sizes & 0x7fff) >= 0x7c00) return false;

      const F32 inverse = 1.0f / larger(sizes, splat(1e-10f));
      for (int i = 0; i < kBlockChannels; ++i) x[i] = x[i] * inverse * kTqSigns[i];
      butterflies_between<kBlockChannels>(x);
      U32 words[Bits] = {};
      for (int i = 0; i < kBlockChannels; ++i) {
        const U32 index = index_of(x[i] * kOneOverRoot32);
        const int word = i * Bits / 32, shift = i * Bits % 32;
        words[word] |= index << shift;
        if (shift + Bits > 32) words[word + 1] |= index >> (32 - shift);
      }

      for (int lane = 0; lane < lesser(kLanes, blocks - first); ++lane, out += kBlockBytes) {
        store<uint16_t>(out, stored_sizes[lane]);
        for (int word = 0; word < Bits; ++word)
          store<uint32_t>(out + 2 + 4 * word, words[word][lane]);
      }
    }
    return true;
  }

 private:
  static NPU_OPS_INLINE F32 root(F32 squares) {
    for (int lane = 0; lane < kLanes; ++lane) squares[lane] = __builtin_sqrtf(squares[lane]);
    return squares;
  }

  // The number of boundaries below each value, by bisection.
  static NPU_OPS_INLINE U32 index_of(F32 value) {
    U32 index{};
    NPU_OPS_UNROLL
    for (uint32_t step = 1 << (Bits - 1); step > 0; step /= 2) {
      const F32 boundary = look_up<1 << Bits>(kTqBoundaries[Bits - 3], index + (step - 1));
      index = boundary < value ? index + step : index;
    }
    return index;
  }
};

}  // namespace
}  // namespace npu_ops
