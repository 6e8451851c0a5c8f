#include "ops/attention/flash.h"

#include <algorithm>
#include <cfloat>

namespace npu_ops {
namespace {

// Beyond this, staging a tile once costs less than decoding it for each narrow panel.
constexpr int64_t kMostNarrowRows = 2 * kNarrowPanel;

// An odd number of cache lines, so that a tile's rows spread over the cache's sets.
int64_t stride_for(int64_t words) { return words | 16; }

bool narrow_panels_read(RowFormat format) {
  return is_rotated(format.id) ||
         (format.id < FormatId::kInt8 && format.width % kBlockChannels == 0);
}

int64_t lines_of(const TileRows& rows) { return kTileKeys * (row_bytes(rows.format) / 64 + 3); }

// Lists the cache lines of the next tile, row by row.
int64_t list_upcoming(const Tile& tile, Scratch<const char*>& room) {
  const char** const first =
      room.reserve(lines_of(tile.keys) + lines_of(tile.rope) + lines_of(tile.values));
  const char** next = first;
  const TileRows* const parts[] = {&tile.keys, &tile.rope,
                                   tile.values_are_keys ? nullptr : &tile.values};
  for (int i = 0; i < kTileKeys; ++i) {
    for (const TileRows* part : parts) {
      if (!part || !part->upcoming) continue;
      const auto start = reinterpret_cast<uintptr_t>(part->upcoming[i]);
      const uintptr_t end = start + row_bytes(part->format);
      for (uintptr_t line = start & -64; line < end; line += 64)
        *next++ = reinterpret_cast<const char*>(line);
      if (part->upcoming_scales) *next++ = part->upcoming_scales[i];
    }
  }
  return next - first;
}

TileRows as_rows(const float* staged, int64_t stride, int64_t width, const char** starts) {
  for (int i = 0; i < kTileKeys; ++i)
    starts[i] = reinterpret_cast<const char*>(staged + i * stride);
  return {{FormatId::kFloat32, width}, starts, 0, starts};
}

}  // namespace

void QueryBlock::reset(const Kernels& kernels, const AttentionForm& form, int64_t rows,
                       Stage& stage, const Load& load) {
  kernels_ = &kernels.attention;
  form_ = form;
  rows_ = rows;
  narrow_ = rows <= kMostNarrowRows;
  pairs_ = form.bfloat16_suffices && !narrow_ ? kernels_->pairs : nullptr;
  rows_per_panel_ = narrow_ ? kNarrowPanel : kernels_->widest_panel;
  least_end_ = INT32_MAX;
  make_panels();
  for (size_t i = 0; i < panels_.size(); ++i)
    load_panel(panels_[i], i * rows_per_panel_, stage, load);
}

void QueryBlock::make_panels() {
  const int64_t key_width = form_.query_width(), value_width = padded_width(form_.values.width);
  const int64_t entries = ceil_div(rows_per_panel_, kMaxLanes) * kMaxLanes, lanes = kernels_->lanes;
  const int64_t count = ceil_div(rows_, rows_per_panel_);
  float* next = room_.reserve(count * (rows_per_panel_ * (key_width + value_width) + 3 * entries));
  const auto take = [&](int64_t floats) { return (next += floats) - floats; };
  const auto filled = [&](int64_t floats, float value) {
    return std::fill_n(take(floats), floats, value) - floats;
  };
  panels_.clear();
  for (int64_t first = 0; first < rows_; first += rows_per_panel_) {
    const int64_t live = lesser(rows_per_panel_, rows_ - first);
    const int64_t rows = narrow_ ? (live == 3 ? 4 : live) : ceil_div(live, lanes) * lanes;
    panels_.push_back({rows, key_width, value_width, form_.scale * kLog2OfE, take(rows * key_width),
                       filled(rows * value_width, 0), filled(entries, -FLT_MAX), filled(entries, 0),
                       reinterpret_cast<int32_t*>(filled(entries, 0))});
  }
}

void QueryBlock::load_panel(const Panel& panel, int64_t first_row, Stage& stage, const Load& load) {
  const int64_t width = panel.key_width, lanes = kernels_->lanes,
                step = narrow_ ? panel.rows : lanes;
  for (int64_t first = 0; first < panel.rows; first += step) {
    float* const queries = narrow_ ? panel.queries : stage.rows.reserve(lanes * width);
    std::fill_n(queries, step * width, 0.0f);
    for (int64_t row = first; row < lesser(first + step, rows_ - first_row); ++row) {
      float* const query = queries + (row - first) * width;
      const int64_t end = load(first_row + row, query);
      for (int64_t i = row; i < greater(panel.rows, lanes); i += panel.rows) panel.ends[i] = end;
      least_end_ = lesser(least_end_, end);
      if (is_rotated(form_.keys.id)) kernels_->rotate(query, width, false);
      if (pairs_) kernels_->narrow(query, width, DType::kBFloat16, reinterpret_cast<char*>(query));
    }
    if (!narrow_)
      kernels_->transpose(queries, lanes, pairs_ ? width / 2 : width, width, panel.queries + first,
                          panel.rows);
  }
}

StagedTile QueryBlock::staged(const Tile& tile, Stage& stage) const {
  const StageRows stage_rows = pairs_ ? pairs_->stage : kernels_->stage;
  const int64_t items = pairs_ ? 2 : 1, value_width = padded_width(form_.values.width);
  const int64_t key_stride = stride_for(form_.query_width() / items);
  float* const keys = stage.keys.reserve(kTileKeys * key_stride);
  stage_rows(tile.keys, tile.count, keys, key_stride);
  if (form_.rope_width)
    stage_rows(tile.rope, tile.count, keys + padded_width(form_.keys.width) / items, key_stride);

  const int64_t upcoming = list_upcoming(tile, stage.upcoming);
  StagedTile result{keys, keys, key_stride, key_stride, stage.upcoming.reserve(0), upcoming};
  if (!tile.values_are_keys) {
    result.value_stride = stride_for(value_width / items);
    float* const values = stage.values.reserve(kTileKeys * result.value_stride);
    stage_rows(tile.values, tile.count, values, result.value_stride);
    result.values = values;
  }
  if (!pairs_) return result;
  const int64_t stride = stride_for(value_width);
  float* const pairs = stage.pairs.reserve(kTileKeys / 2 * stride);
  pairs_->pair_rows(result.values, tile.count, value_width, result.value_stride, pairs, stride);
  return {keys, pairs, key_stride, stride, result.upcoming, upcoming};
}

void QueryBlock::add_tile(const Tile& tile, Stage& stage) {
  const bool masked = tile.count < kTileKeys || tile.first + tile.count > least_end_;
  const TileSpan span{static_cast<int32_t>(tile.first), static_cast<int32_t>(tile.count), masked};
  if (!narrow_) {
    StagedTile rows = staged(tile, stage);
    rows.upcoming_count /= panels_.size();
    for (const Panel& panel : panels_) {
      (pairs_ ? pairs_->attend : kernels_->attend_wide)(panel, span, rows);
      rows.upcoming += rows.upcoming_count;
    }
    return;
  }
  TileRows keys = tile.keys, values = tile.values;
  const char *key_starts[kTileKeys], *value_starts[kTileKeys];
  if (form_.rope_width || !narrow_panels_read(keys.format) || !narrow_panels_read(values.format)) {
    const StagedTile rows = staged(tile, stage);
    std::for_each_n(rows.upcoming, rows.upcoming_count, prefetch_to_l2);
    keys = as_rows(rows.keys, rows.key_stride, panels_[0].key_width, key_starts);
    values = as_rows(rows.values, rows.value_stride, panels_[0].value_width, value_starts);
  }
  for (const Panel& panel : panels_) kernels_->attend_narrow(panel, span, keys, values);
}

void QueryBlock::read(Stage& stage, const std::function<void(int64_t, Partial&)>& take) const {
  const int64_t width = padded_width(form_.values.width), lanes = kernels_->lanes;
  float* const turned = narrow_ ? nullptr : stage.rows.reserve(lanes * width);
  for (int64_t row = 0; row < rows_; ++row) {
    const Panel& panel = panels_[row / rows_per_panel_];
    const int64_t place = row % rows_per_panel_;
    if (!narrow_ && place % lanes == 0)
      kernels_->transpose(panel.sums + place, width, lanes, panel.rows, turned, width);
    Partial partial{panel.peaks[place], 0,
                    narrow_ ? panel.sums + place * width : turned + place % lanes * width};
    for (int64_t i = place; i < greater(panel.rows, lanes); i += panel.rows)
      partial.total += panel.totals[i];
    take(row, partial);
  }
}

}  // namespace npu_ops
