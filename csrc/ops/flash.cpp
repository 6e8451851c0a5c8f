#include "ops/flash.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace npu_ops {
namespace {

constexpr float kLog2OfE = 1.4426950408889634;
// Beyond this, staging a tile once costs less than decoding it for each narrow panel.
constexpr int64_t kMostNarrowRows = 2 * kNarrowPanel;

// An odd number of cache lines, so that a tile's rows spread over the cache's sets.
int64_t staged_stride(RowFormat format) { return padded_width(format.width) + 16; }

float* stage_rows(const AttentionKernels& kernels, const TileRows& rows, int64_t count,
                  Scratch<float>& room) {
  const int64_t stride = staged_stride(rows.format);
  float* const staged = room.reserve(kTileKeys * stride);
  kernels.stage(rows, count, staged, stride);
  return staged;
}

// Narrow panels read whole blocks, so other widths go through fp32.
void pad_to_blocks(const AttentionKernels& kernels, TileRows& rows, int64_t count,
                   Scratch<float>& room, const char** starts) {
  if (is_rotated(rows.format.codec) || rows.format.width % kBlockChannels == 0) return;
  const float* const staged = stage_rows(kernels, rows, count, room);
  for (int i = 0; i < kTileKeys; ++i) {
    starts[i] = reinterpret_cast<const char*>(staged + i * staged_stride(rows.format));
  }
  rows = {{Codec::kFloat32, padded_width(rows.format.width)}, starts, 0, starts};
}

}  // namespace

void Partial::merge(const Partial& other, int64_t width) {
  const float joint_peak = std::max(peak, other.peak);
  const float mine = std::exp2(peak - joint_peak), theirs = std::exp2(other.peak - joint_peak);
  for (int64_t i = 0; i < width; ++i) sums[i] = sums[i] * mine + other.sums[i] * theirs;
  total = total * mine + other.total * theirs;
  peak = joint_peak;
}

void Partial::finish(const Kernels& kernels, RowFormat values, DType dtype, char* out) {
  const int64_t width = padded_width(values.width);
  const float share = total == 0 ? 0 : 1 / total;
  for (int64_t i = 0; i < width; ++i) sums[i] *= share;
  if (is_rotated(values.codec)) kernels.attention.rotate(sums, width, true);
  kernels.attention.narrow(sums, values.width, dtype, out);
}

void QueryBlock::reset(const Kernels& kernels, int64_t rows, RowFormat keys, RowFormat values) {
  kernels_ = &kernels.attention;
  narrow_ = rows <= kMostNarrowRows;
  rotated_keys_ = is_rotated(keys.codec);
  rows_per_panel_ = narrow_ ? kNarrowPanel : kernels_->widest_panel;
  least_end_ = INT32_MAX;

  const int64_t key_width = padded_width(keys.width), value_width = padded_width(values.width);
  const int64_t entries = ceil_div(rows_per_panel_, kMaxLanes) * kMaxLanes;
  const int64_t count = ceil_div(rows, rows_per_panel_);
  float* next = room_.reserve(count * (rows_per_panel_ * (key_width + value_width) + 3 * entries));
  const auto take = [&](int64_t floats, float value) {
    return std::fill_n(next, floats, value), (next += floats) - floats;
  };
  panels_.clear();
  for (int64_t first = 0; first < rows; first += rows_per_panel_) {
    const int64_t live = lesser(rows_per_panel_, rows - first), lanes = kernels_->lanes;
    const int64_t padded = narrow_ ? (live == 3 ? 4 : live) : ceil_div(live, lanes) * lanes;
    panels_.push_back({padded, key_width, value_width, take(padded * key_width, 0),
                       take(padded * value_width, 0), take(entries, -FLT_MAX), take(entries, 0),
                       reinterpret_cast<int32_t*>(take(entries, 0))});
  }
}

void QueryBlock::set_query(int64_t row, float* query, float scale, int32_t end) {
  const Panel& panel = panels_[row / rows_per_panel_];
  row %= rows_per_panel_;
  if (rotated_keys_) kernels_->rotate(query, panel.key_width, false);
  const float factor = scale * kLog2OfE;
  if (narrow_) {
    for (int64_t i = 0; i < panel.key_width; ++i)
      panel.queries[row * panel.key_width + i] = query[i] * factor;
  } else {
    for (int64_t i = 0; i < panel.key_width; ++i)
      panel.queries[i * panel.rows + row] = query[i] * factor;
  }
  for (int64_t i = row; i < greater(panel.rows, kernels_->lanes); i += panel.rows)
    panel.ends[i] = end;
  least_end_ = std::min(least_end_, end);
}

void QueryBlock::add_tile(int32_t first, int32_t count, TileRows keys, TileRows values,
                          Stage& stage) {
  const TileSpan span{first, count, count < kTileKeys || first + count > least_end_};
  if (narrow_) {
    const char *key_starts[kTileKeys], *value_starts[kTileKeys];
    pad_to_blocks(*kernels_, keys, count, stage.keys, key_starts);
    pad_to_blocks(*kernels_, values, count, stage.values, value_starts);
    for (const Panel& panel : panels_) kernels_->attend_narrow(panel, span, keys, values);
    return;
  }
  const float* const staged_keys = stage_rows(*kernels_, keys, count, stage.keys);
  const float* const staged_values = stage_rows(*kernels_, values, count, stage.values);
  for (const Panel& panel : panels_) {
    kernels_->attend_wide(panel, span, staged_keys, staged_stride(keys.format), staged_values,
                          staged_stride(values.format));
  }
}

void QueryBlock::read(int64_t row, Partial& partial) const {
  const Panel& panel = panels_[row / rows_per_panel_];
  row %= rows_per_panel_;
  partial.peak = panel.peaks[row];
  partial.total = 0;
  for (int64_t i = row; i < greater(panel.rows, kernels_->lanes); i += panel.rows)
    partial.total += panel.totals[i];
  if (narrow_) {
    std::copy_n(panel.sums + row * panel.value_width, panel.value_width, partial.sums);
  } else {
    for (int64_t i = 0; i < panel.value_width; ++i)
      partial.sums[i] = panel.sums[i * panel.rows + row];
  }
}

}  // namespace npu_ops
