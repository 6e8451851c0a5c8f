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

// Matrix registers are slow to fill and to empty, so they sum the values of several tiles at once.
constexpr int kRunKeys = 4 * kTileKeys;
constexpr int kMatrixPanel = 32;

// Each row is its staged values times a scale, plus a bias.
struct RowFactors {
  float key_scale, key_bias, value_scale, value_bias;
};

// The tiles whose values have yet to be summed.
struct Run {
  TileSpan span;
  float* logits;  // [panel][vector][kRunKeys][lane]
  float* values;  // kRunKeys / 2 words for each channel, in the kernels' own order
  int64_t value_width;
  // Given if nothing may be rounded to bfloat16. Each weight is then the sum of three bfloat16
  // values.
  RowFactors* factors;
};

// Panels on matrix registers, in bfloat16. Queries lie as for PairKernels, and sums as in a narrow
// panel.
struct MatrixKernels {
  StageRows stage;
  StageRows stage_exactly;  // bfloat16 rows, or affine int8 rows without their factors
  // Appends `count` staged keys to the run, whose span the caller then extends.
  void (*extend)(const Panel* panels, int64_t panel_count, const StagedTile&, int64_t count,
                 const Run&);
  void (*finish)(const Panel* panels, int64_t panel_count, const Run&);
};

// Rows of int8 codes, with a scale for each group of channels. Both are whole blocks.
struct StagedCodes {
  const float* words;
  int64_t stride;
  const float* scales;  // [row][block]
  int64_t width, group_width;
};

struct CodeTiles {
  StagedCodes keys, values;
  StagedTile rope;  // its keys are fp32, and it has no values
};

// Wide panels that multiply int8 rows as they are, by queries and weights rounded to 8 bits.
struct CodeKernels {
  // In place, for the first `width` channels of a loaded panel.
  void (*quantise_queries)(const Panel&, int64_t width, int64_t group_width);
  // A word of keys holds four channels, and one of values four keys.
  StageRows stage_keys;
  void (*stage_values)(const TileRows&, int64_t count, int64_t width, float* out, int64_t stride);
  void (*attend)(const Panel&, TileSpan, const CodeTiles&);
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
  // Each is null without its instructions.
  const PairKernels* pairs = nullptr;
  const MatrixKernels* matrices = nullptr;
  const CodeKernels* codes = nullptr;
};

}  // namespace npu_ops
