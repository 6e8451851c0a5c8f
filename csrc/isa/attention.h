// What each instruction set provides for cached rows, and for attention over them.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "core/tensor.h"

namespace npu_ops {

// How one head's key or value is stored. docs/kv-cache.md has the layouts.
enum class Codec { kFloat32, kFloat16, kBFloat16, kInt8, kTq3, kTq4 };

// TQ's block. In fp32, every row is padded with zeros to a whole number of these.
constexpr int kBlockChannels = 32;
// The keys that attention takes at a time.
constexpr int kTileKeys = 64;
// Up to this many queries in a panel lie along their channels; more lie across the lanes.
constexpr int kNarrowPanel = 4;

static constexpr int64_t padded_width(int64_t width) {
  return ceil_div(width, kBlockChannels) * kBlockChannels;
}
static constexpr bool is_rotated(Codec codec) {
  return codec == Codec::kTq3 || codec == Codec::kTq4;
}

struct RowFormat {
  Codec codec;
  int64_t width;
};

static constexpr int64_t row_bytes(RowFormat format) {
  if (format.codec == Codec::kInt8) return format.width + 8;
  if (!is_rotated(format.codec)) return format.width * (format.codec == Codec::kFloat32 ? 4 : 2);
  return ceil_div(format.width, kBlockChannels) * (format.codec == Codec::kTq3 ? 14 : 18);
}

// Row i starts at starts[i] + offset. All kTileKeys of them are safe to read.
struct TileRows {
  RowFormat format;
  const char* const* starts;
  int64_t offset;
  const char* const* upcoming;  // as many rows to prefetch
};

// Queries that share their keys, and their running softmax. `rows` is 1, 2 or 4 in a narrow panel,
// and whole vectors in a wide one. Logits are in powers of two.
struct Panel {
  int64_t rows;
  int64_t key_width, value_width;  // padded
  float* queries;                  // narrow: [rows][key_width]; wide: [key_width][rows]
  float* sums;                     // of weighted values, laid out likewise
  // These three fill at least a vector. Entry i is for row i % rows.
  float *peaks, *totals;  // the largest logit; a share of the weights' sum
  int32_t* ends;          // a row sees the keys before this position
};

struct TileSpan {
  int32_t first, count;  // positions
  bool masked;           // whether the tile is short, or some row ends within it
};

struct AttentionKernels {
  int lanes, widest_panel;

  // From fp32 [count][padded width], which is overwritten. Returns false if a row has no encoding.
  bool (*encode_rows)(RowFormat, float* values, int64_t count, char* out);
  // To fp32 [padded width], exactly as the codec defines it.
  void (*decode_row)(RowFormat, const char* row, float* out);
  // Into TQ's basis, or back, in place.
  void (*rotate)(float* values, int64_t padded_width, bool back);
  void (*narrow)(const float* values, int64_t count, DType dtype, char* out);

  // To fp32 rows `stride` apart, `count` rounded up to 16 of them. TQ stays rotated.
  void (*stage)(const TileRows&, int64_t count, float* out, int64_t stride);
  // Each adds a tile to a panel. The first needs rows of whole blocks; the second, staged ones.
  void (*attend_narrow)(const Panel&, TileSpan, const TileRows& keys, const TileRows& values);
  void (*attend_wide)(const Panel&, TileSpan, const float* keys, int64_t key_stride,
                      const float* values, int64_t value_stride);
};

}  // namespace npu_ops
