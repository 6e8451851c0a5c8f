// Attention for many queries, as two matrix products. Queries lie across the lanes and the staged
// keys and values are broadcast, so there is no horizontal step.
#pragma once

#include "kernels/attention/softmax.h"

namespace npu_ops {
namespace {

constexpr int kWidestPanelVectors = kRegisters < 32 ? 3 : 4;

// How two 32-bit words multiply. Here each is one fp32; an instruction set may pack more in.
struct Float32Words {
  static constexpr int kItems = 1;

  static NPU_OPS_INLINE F32 add(F32 sum, U32 a, U32 b) { return add_product(sum, (F32)a, (F32)b); }
  // From kItems vectors of weights, `stride` floats apart.
  static NPU_OPS_INLINE U32 pack(const float* weights, int64_t) { return load<U32>(weights); }
};

// A matrix whose words are broadcast.
struct Scalars {
  const float* words;
  int64_t line_stride, depth_stride;
};

// Spreads the next tile's loads over this one's products. At once, they would wait for each other.
class LinePrefetcher {
 public:
  LinePrefetcher(const StagedTile& tile, int64_t products)
      : next_(tile.upcoming),
        end_(next_ + tile.upcoming_count),
        rate_((tile.upcoming_count << 16) / products) {}

  struct Lines {
    const char* const* addresses;
    int64_t count;
  };
  // Returns the share of `products`.
  NPU_OPS_INLINE Lines take(int64_t products, int64_t most) {
    const int64_t count = lesser(lesser(end_ - next_, most), (products * rate_ >> 16) + 1);
    return {(next_ += count) - count, count};
  }

 private:
  const char* const* next_;
  const char* const* const end_;
  const int64_t rate_;  // in lines for 2^16 products
};

// out[line] = out[line] * keep + the sum over depth of scalars[line][depth] * vectors[depth], where
// a null `keep` is zero. Lines are rounded up to 16.
template <class Words, int Vectors>
NPU_OPS_INLINE void multiply(Scalars scalars, const float* vectors, int64_t lines, int64_t depth,
                             const F32* keep, float* out, LinePrefetcher& prefetcher) {
  constexpr int kLines = kRegisters < 32 ? (Vectors == 1 ? 8 : 4)
                                         : (Vectors == 1   ? 16
                                            : Vectors == 2 ? 8
                                                           : 4);
  constexpr int kRows = Vectors * kLanes;
  for (int64_t first = 0; first < lines; first += kLines, out += kLines * kRows) {
    const auto upcoming = prefetcher.take(kLines * depth, depth);
    F32 sums[kLines * Vectors];
    NPU_OPS_UNROLL
    for (int i = 0; i < kLines * Vectors; ++i)
      sums[i] = keep ? load<F32>(out + i * kLanes) * keep[i % Vectors] : F32{};
    const float* words = scalars.words + first * scalars.line_stride;
    for (int64_t step = 0; step < depth; ++step, words += scalars.depth_stride) {
      if (step < upcoming.count) prefetch_to_l2(upcoming.addresses[step]);
      U32 across[Vectors];
      NPU_OPS_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load<U32>(vectors + step * kRows + v * kLanes);
      NPU_OPS_UNROLL
      for (int i = 0; i < kLines * Vectors; ++i) {
        const U32 word = splat(load<uint32_t>(words + i / Vectors * scalars.line_stride));
        sums[i] = Words::add(sums[i], across[i % Vectors], word);
      }
    }
    NPU_OPS_UNROLL
    for (int i = 0; i < kLines * Vectors; ++i) store(out + i * kLanes, sums[i]);
  }
}

template <class Words, int Vectors>
void attend_vectors(const Panel& panel, TileSpan span, const StagedTile& tile) {
  constexpr int kRows = Vectors * kLanes;
  constexpr int64_t kWordsInL1 = lesser(96, (16 << 10) / (4 * kRows));
  const int64_t key_words = panel.key_width / Words::kItems,
                steps = ceil_div(span.count, Words::kItems);
  alignas(64) float weights[kTileKeys * kRows];
  LinePrefetcher prefetcher(tile, key_words * span.count + panel.value_width * steps);
  F32 keep[Vectors];
  for (F32& each : keep) each = splat(1.0f);
  for (int64_t word = 0; word < key_words; word += kWordsInL1) {
    multiply<Words, Vectors>({tile.keys + word, tile.key_stride, 1}, panel.queries + word * kRows,
                             span.count, lesser(kWordsInL1, key_words - word),
                             word ? keep : nullptr, weights, prefetcher);
  }
  for (int v = 0; v < Vectors; ++v) {
    keep[v] = weigh<1>(panel, v * kLanes, span, weights + v * kLanes, steps * Words::kItems, kRows);
  }
  for (int64_t i = 0; Words::kItems > 1 && i < steps * Vectors; ++i) {
    const float* const unpacked =
        weights + i / Vectors * Words::kItems * kRows + i % Vectors * kLanes;
    store(weights + i * kLanes, Words::pack(unpacked, kRows));
  }
  multiply<Words, Vectors>({tile.values, 1, tile.value_stride}, weights, panel.value_width, steps,
                           keep, panel.sums, prefetcher);
}

template <class Words, int Vectors = kWidestPanelVectors>
void attend_wide(const Panel& panel, TileSpan span, const StagedTile& tile) {
  if constexpr (Vectors > 1) {
    if (panel.rows < Vectors * kLanes) return attend_wide<Words, Vectors - 1>(panel, span, tile);
  }
  attend_vectors<Words, Vectors>(panel, span, tile);
}

void transpose(const float* source, int64_t rows, int64_t columns, int64_t stride, float* out,
               int64_t out_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const char* starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      starts[lane] = reinterpret_cast<const char*>(source + (row + lane) * stride);
    for (int64_t column = 0; column < columns; column += 4) {
      U32 four[4];
      load_columns(starts, 4 * column, four);
      NPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) store(out + (column + i) * out_stride + row, four[i]);
    }
  }
}

}  // namespace
}  // namespace npu_ops
