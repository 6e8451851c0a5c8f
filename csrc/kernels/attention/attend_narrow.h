// Attention for up to four queries. Channels lie across the lanes, and each row is decoded in
// registers, so the cache is read once and nothing else is written.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/kv_cache/row_reader.h"

namespace npu_ops {
namespace {

// logits[key][row], for `count` keys rounded up to 16.
template <class Reader, int Rows>
__attribute__((noinline)) void dot_rows(const Panel& panel, const TileRows& keys, int64_t count,
                                        float* logits) {
  constexpr int kKeysAtOnce = kRegisters < 32 && Rows == 4 ? 2 : 4;
  constexpr int kDots = greater(kLanes, kKeysAtOnce * Rows);
  const int64_t width = panel.key_width, stored_width = keys.format.width,
                bytes = row_bytes(keys.format);
  for (int64_t first = 0; first < count; first += kDots / Rows) {
    F32 dots[kDots];
    for (int done = 0; done < kDots / Rows; done += kKeysAtOnce) {
      const char* rows[kKeysAtOnce];
      F32 sums[kKeysAtOnce * Rows] = {};
      const char* const* const upcoming = keys.upcoming + first + done;
      for (int64_t byte = 0; byte < bytes; byte += 64) {
        NPU_OPS_UNROLL
        for (int key = 0; key < kKeysAtOnce; ++key) prefetch_to_l2(upcoming[key] + byte);
      }
      NPU_OPS_UNROLL
      for (int key = 0; key < kKeysAtOnce; ++key)
        rows[key] = keys.starts[first + done + key] + keys.offset;
      for (int64_t channel = 0; channel < width; channel += kBlockChannels) {
        NPU_OPS_UNROLL
        for (int key = 0; key < kKeysAtOnce; ++key) {
          F32 block[kBlockVectors];
          Reader::template read<kBlockVectors>(rows[key], stored_width, channel, block);
          NPU_OPS_UNROLL
          for (int i = 0; i < kBlockVectors * Rows; ++i) {
            const int v = i / Rows, row = i % Rows;
            const F32 query = load<F32>(panel.queries + row * width + channel + v * kLanes);
            sums[key * Rows + row] = add_product(sums[key * Rows + row], block[v], query);
          }
        }
      }
      NPU_OPS_UNROLL
      for (int i = 0; i < kKeysAtOnce * Rows; ++i) dots[done * Rows + i] = sums[i];
    }
    NPU_OPS_UNROLL
    for (int i = 0; i < kDots; i += kLanes) store(logits + first * Rows + i, sum_each(dots + i));
  }
}

// The earlier tiles' sums become sums * decay + shift. Lane i is for row i.
struct Carry {
  F32 decay, shift;
};

template <class Reader, int Rows, int Vectors>
NPU_OPS_INLINE void add_channels(const Panel& panel, const TileRows& values, int64_t count,
                                 const float* weights, const Carry& carry, int64_t channel) {
  const int64_t width = values.format.width, bytes = row_bytes(values.format);
  // Each pass over the tile prefetches its own share of the upcoming rows.
  const int64_t first_byte = bytes * channel / panel.value_width;
  constexpr int kLines = ceil_div(Reader::kMostBlockBytes * Vectors, 64 * kBlockVectors);
  const auto place = [&](int i) NPU_OPS_INLINE_LAMBDA {
    return panel.sums + i / Vectors * panel.value_width + channel + i % Vectors * kLanes;
  };
  F32 sums[Rows * Vectors];
  NPU_OPS_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i)
    sums[i] = add_product(splat(carry.shift[i / Vectors]), load<F32>(place(i)),
                          splat(carry.decay[i / Vectors]));
  for (int64_t key = 0; key < count; ++key) {
    NPU_OPS_UNROLL
    for (int line = 0; line < kLines; ++line)
      prefetch_to_l2(values.upcoming[key] + first_byte + 64 * line);
    F32 value[Vectors];
    Reader::template read<Vectors>(values.starts[key] + values.offset, width, channel, value);
    NPU_OPS_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      sums[i] = add_product(sums[i], value[i % Vectors], splat(weights[key * Rows + i / Vectors]));
    }
  }
  NPU_OPS_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) store(place(i), sums[i]);
}

template <class Reader, int Rows>
__attribute__((noinline)) void add_rows(const Panel& panel, const TileRows& values, int64_t count,
                                        const float* weights, const Carry& carry) {
  constexpr int kVectors = kRegisters < 32 && Rows == 4 ? 2 : 4;
  int64_t channel = 0;
  for (; channel + kVectors * kLanes <= panel.value_width; channel += kVectors * kLanes) {
    add_channels<Reader, Rows, kVectors>(panel, values, count, weights, carry, channel);
  }
  if constexpr (kVectors > kBlockVectors) {
    if (channel < panel.value_width) {
      add_channels<Reader, Rows, kBlockVectors>(panel, values, count, weights, carry, channel);
    }
  }
}

// A tile of int8 rows' scales and biases. They apply to the logits and weights, which are far fewer
// than the channels.
template <int Rows>
class Int8Factors {
 public:
  explicit Int8Factors(const TileRows& rows) {
    for (int key = 0; key < kTileKeys; ++key)
      std::memcpy(pairs_ + 2 * key, rows.starts[key] + rows.offset + rows.format.width, 8);
    std::memset(pairs_ + 2 * kTileKeys, 0, sizeof pairs_ - 8 * kTileKeys);
  }

  void apply_to_logits(const Panel& panel, float* logits, int64_t vectors) const {
    F32 query_sums{};
    for (int row = 0; row < Rows; ++row) {
      F32 sum{};
      for (int64_t i = 0; i < panel.key_width; i += kLanes)
        sum += load<F32>(panel.queries + row * panel.key_width + i);
      query_sums = lane_numbers() % Rows == row ? spread_sum<1>(sum) : query_sums;
    }
    for (int64_t v = 0; v < vectors; ++v, logits += kLanes) {
      store(logits, add_product(of<kBias>(v) * query_sums, load<F32>(logits), of<kScale>(v)));
    }
  }

  // Returns what the biases add to every channel of each row.
  F32 apply_to_weights(float* weights, int64_t vectors) const {
    F32 shifts{};
    for (int64_t v = 0; v < vectors; ++v, weights += kLanes) {
      shifts = add_product(shifts, load<F32>(weights), of<kBias>(v));
      store(weights, load<F32>(weights) * of<kScale>(v));
    }
    return spread_sum<Rows>(shifts);
  }

 private:
  enum { kScale, kBias };

  // Each lane takes its key's factor.
  template <int Factor>
  NPU_OPS_INLINE F32 of(int64_t vector) const {
    const float* const first = pairs_ + 2 * vector * (kLanes / Rows);
    return shuffle<place<Factor>>(load<F32>(first), load<F32>(first + kLanes));
  }
  template <int Factor>
  static constexpr int place(int lane) {
    return lane / Rows * 2 + Factor;
  }

  float pairs_[2 * (kTileKeys + kLanes)];
};

template <int Rows>
void attend_rows(const Panel& panel, TileSpan span, const TileRows& keys, const TileRows& values) {
  alignas(64) float weights[kTileKeys * Rows];
  const int64_t vectors = ceil_div(span.count * Rows, kLanes);
  with_reader<Int8CodeReader>(keys.format.id, [&](auto reader) {
    dot_rows<decltype(reader), Rows>(panel, keys, span.count, weights);
  });
  if (keys.format.id == FormatId::kInt8Affine)
    Int8Factors<Rows>(keys).apply_to_logits(panel, weights, vectors);

  Carry carry{weigh<kLanes / Rows>(panel, 0, span, weights, vectors, kLanes), {}};
  if (values.format.id == FormatId::kInt8Affine)
    carry.shift = Int8Factors<Rows>(values).apply_to_weights(weights, vectors);
  with_reader<Int8CodeReader>(values.format.id, [&](auto reader) {
    add_rows<decltype(reader), Rows>(panel, values, span.count, weights, carry);
  });
}

void attend_narrow(const Panel& panel, TileSpan span, const TileRows& keys,
                   const TileRows& values) {
  if (panel.rows == 1) return attend_rows<1>(panel, span, keys, values);
  if (panel.rows == 2) return attend_rows<2>(panel, span, keys, values);
  return attend_rows<kNarrowPanel>(panel, span, keys, values);
}

}  // namespace
}  // namespace npu_ops
