// What each instruction set provides for cached rows, and for attention over them.
#pragma once

#include <cstdint>

#include "core/numbers.h"
#include "formats/key_formats.h"

namespace npu_ops {

// TQ's block. In fp32, every row is padded with zeros to a whole number of these.
constexpr int kBlockChannels = 32;
// The keys that attention takes at a time.
constexpr int kTileKeys = 64;
// Up to this many queries in a panel lie along their channels; more lie across the lanes.
constexpr int kNarrowPanel = 4;

static constexpr int64_t padded_width(int64_t width) {
  return ceil_div(width, kBlockChannels) * kBlockChannels;
}
static constexpr bool is_rotated(FormatId id) {
  return id == FormatId::kTq3 || id == FormatId::kTq4;
}

static inline void prefetch_to_l2(const char* address) { __builtin_prefetch(address, 0, 2); }

// Row i starts at starts[i] + offset. All kTileKeys of them are safe to read.
struct TileRows {
  RowFormat format;
  const char* const* starts;
  int64_t offset;
  const char* const* upcoming;    // as many rows to prefetch
  const float* scales = nullptr;  // for bare codes: [row][block]
  const char* const* upcoming_scales = nullptr;
};

// Queries that share their keys, and their running softmax. `rows` is 1, 2 or 4 in a narrow panel,
// and whole vectors in a wide one. Logits are in powers of two once scaled.
struct Panel {
  int64_t rows;
  int64_t key_width, value_width;  // padded
  float scale;
  float* queries;  // narrow: [rows][key_width]; wide: [key_width][rows]
  float* sums;     // of weighted values, laid out likewise
  // These three fill at least a vector. Entry i is for row i % rows.
  float *peaks, *totals;  // the largest logit; a share of the weights' sum
  int32_t* ends;          // a row sees the keys before this position
};

struct TileSpan {
  int32_t first, count;  // positions
  bool masked;           // whether the tile is short, or some row ends within it
};

// A tile's rows, decoded for wide panels. Strides are in 32-bit words.
struct StagedTile {
  const float *keys, *values;
  int64_t key_stride, value_stride;
  const char* const* upcoming;  // cache lines to prefetch meanwhile
  int64_t upcoming_count;
};

// To rows `stride` words apart, `count` rounded up to 16 of them. TQ stays rotated.
using StageRows = void (*)(const TileRows&, int64_t count, float* out, int64_t stride);
using AttendWide = void (*)(const Panel&, TileSpan, const StagedTile&);

// Wide panels in bfloat16. A word of queries or keys holds two channels, and one of values two
// keys.
struct PairKernels {
  StageRows stage;
  // From staged rows to the values' form.
  void (*pair_rows)(const float* staged, int64_t count, int64_t width, int64_t stride, float* out,
                    int64_t out_stride);
  AttendWide attend;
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

  StageRows stage;
  // Each adds a tile to a panel. The first needs rows of whole blocks, and no bare codes.
  void (*attend_narrow)(const Panel&, TileSpan, const TileRows& keys, const TileRows& values);
  AttendWide attend_wide;
  // Of 32-bit words, in whole vectors of rows and multiples of 4 columns.
  void (*transpose)(const float* source, int64_t rows, int64_t columns, int64_t stride, float* out,
                    int64_t out_stride);
  const PairKernels* pairs;  // null without the instruction
};

}  // namespace npu_ops
