#include "ops/attention/flash.h"

#include <algorithm>
#include <array>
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

bool exact_in_bfloat16(RowFormat format) {
  return format.id == FormatId::kBFloat16 || format.id == FormatId::kInt8Affine;
}

std::array<float, 2> scale_and_bias(const TileRows& rows, int index) {
  std::array<float, 2> factors{1, 0};
  if (rows.format.id == FormatId::kInt8Affine)
    std::memcpy(factors.data(), rows.starts[index] + rows.offset + rows.format.width,
                sizeof factors);
  return factors;
}

int64_t lines_of(const TileRows& rows) { return kTileKeys * (row_bytes(rows.format) / 64 + 3); }

// Lists the cache lines of the next tile. A prefetch stalls until its page has been looked up, so
// the ends of several rows come first, where their look-ups overlap.
int64_t list_upcoming(const Tile& tile, Scratch<const char*>& room) {
  constexpr int kRowsAtOnce = 8;
  const char** const first =
      room.reserve(lines_of(tile.keys) + lines_of(tile.rope) + lines_of(tile.values));
  const char** next = first;
  const TileRows* parts[3] = {&tile.keys};
  int count = 1;
  if (tile.rope.upcoming) parts[count++] = &tile.rope;
  if (!tile.values_are_keys) parts[count++] = &tile.values;

  for (int start = 0; start < kTileKeys; start += kRowsAtOnce) {
    std::for_each_n(parts, count, [&](const TileRows* part) {
      const int64_t last_byte = row_bytes(part->format) - 1;
      next = std::copy_n(part->upcoming + start, kRowsAtOnce, next);
      for (int i = start; i < start + kRowsAtOnce; ++i) *next++ = part->upcoming[i] + last_byte;
      if (part->upcoming_scales)
        next = std::copy_n(part->upcoming_scales + start, kRowsAtOnce, next);
    });
    std::for_each_n(parts, count, [&](const TileRows* part) {
      const int64_t last_byte = row_bytes(part->format) - 1;
      for (int i = start; i < start + kRowsAtOnce; ++i) {
        for (int64_t byte = 64; byte < last_byte; byte += 64) *next++ = part->upcoming[i] + byte;
      }
    });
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
  kind_ = choose_kind();
  rows_per_panel_ = kind_ == Kind::kNarrow     ? kNarrowPanel
                    : kind_ == Kind::kMatrices ? kMatrixPanel
                                               : kernels_->widest_panel;
  least_end_ = INT32_MAX;
  make_panels();
  for (size_t i = 0; i < panels_.size(); ++i)
    load_panel(panels_[i], i * rows_per_panel_, stage, load);
}

QueryBlock::Kind QueryBlock::choose_kind() const {
  if (form_.bfloat16_suffices && kernels_->matrices && rows_ > kNarrowPanel) return Kind::kMatrices;
  if (rows_ <= kMostNarrowRows) return Kind::kNarrow;
  if (form_.bfloat16_queries && kernels_->matrices && exact_in_bfloat16(form_.keys) &&
      exact_in_bfloat16(form_.values))
    return Kind::kMatrices;
  if (form_.key_group_width && form_.value_group_width && kernels_->codes) return Kind::kCodes;
  return form_.bfloat16_suffices && kernels_->pairs ? Kind::kPairs : Kind::kWide;
}

void QueryBlock::make_panels() {
  const int64_t key_width = form_.query_width(), channels = padded_width(form_.values.width);
  const int64_t value_width = kind_ == Kind::kMatrices ? stride_for(channels) : channels;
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
    const int64_t rows =
        kind_ == Kind::kNarrow ? (live == 3 ? 4 : live) : ceil_div(live, lanes) * lanes;
    panels_.push_back({rows, key_width, value_width, form_.scale * kLog2OfE, take(rows * key_width),
                       filled(rows * value_width, 0), filled(entries, -FLT_MAX), filled(entries, 0),
                       reinterpret_cast<int32_t*>(filled(entries, 0))});
  }
  if (kind_ != Kind::kMatrices) return;
  const int64_t logits = count * kRunKeys * kMatrixPanel;
  float* const room = run_room_.reserve(logits + kRunKeys / 2 * channels);
  run_ = {{},
          room,
          room + logits,
          channels,
          form_.bfloat16_suffices ? nullptr : factors_.reserve(kRunKeys)};
}

void QueryBlock::load_panel(const Panel& panel, int64_t first_row, Stage& stage, const Load& load) {
  const bool narrow = kind_ == Kind::kNarrow;
  const int64_t width = panel.key_width, lanes = kernels_->lanes,
                step = narrow ? panel.rows : lanes;
  for (int64_t first = 0; first < panel.rows; first += step) {
    float* const queries = narrow ? panel.queries : stage.rows.reserve(lanes * width);
    std::fill_n(queries, step * width, 0.0f);
    for (int64_t row = first; row < lesser(first + step, rows_ - first_row); ++row) {
      float* const query = queries + (row - first) * width;
      const int64_t end = load(first_row + row, query);
      for (int64_t i = row; i < greater(panel.rows, lanes); i += panel.rows) panel.ends[i] = end;
      least_end_ = lesser(least_end_, end);
      if (is_rotated(form_.keys.id)) kernels_->rotate(query, width, false);
      if (in_bfloat16())
        kernels_->narrow(query, width, DType::kBFloat16, reinterpret_cast<char*>(query));
    }
    if (!narrow)
      kernels_->transpose(queries, lanes, in_bfloat16() ? width / 2 : width, width,
                          panel.queries + first, panel.rows);
  }
  if (kind_ == Kind::kCodes)
    kernels_->codes->quantise_queries(panel, form_.keys.width, form_.key_group_width);
}

StageRows QueryBlock::stage_function() const {
  if (kind_ == Kind::kMatrices)
    return run_.factors ? kernels_->matrices->stage_exactly : kernels_->matrices->stage;
  return kind_ == Kind::kPairs ? kernels_->pairs->stage : kernels_->stage;
}

StagedTile QueryBlock::staged(const Tile& tile, Stage& stage) const {
  const StageRows stage_rows = stage_function();
  const int64_t items = in_bfloat16() ? 2 : 1, value_width = padded_width(form_.values.width);
  const int64_t key_stride = stride_for(form_.query_width() / items);
  // Matrices take two blocks of 16 keys at a time.
  const int64_t count = kind_ == Kind::kMatrices ? ceil_div(tile.count, 32) * 32 : tile.count;
  float* const keys = stage.keys.reserve(kTileKeys * key_stride);
  stage_rows(tile.keys, count, keys, key_stride);
  if (form_.rope_width)
    stage_rows(tile.rope, count, keys + padded_width(form_.keys.width) / items, key_stride);

  const int64_t upcoming = list_upcoming(tile, stage.upcoming);
  StagedTile result{keys, keys, key_stride, key_stride, stage.upcoming.reserve(0), upcoming};
  if (!tile.values_are_keys) {
    result.value_stride = stride_for(value_width / items);
    float* const values = stage.values.reserve(kTileKeys * result.value_stride);
    stage_rows(tile.values, count, values, result.value_stride);
    result.values = values;
  }
  if (kind_ != Kind::kPairs) return result;
  const int64_t stride = stride_for(value_width);
  float* const pairs = stage.pairs.reserve(kTileKeys / 2 * stride);
  kernels_->pairs->pair_rows(result.values, tile.count, value_width, result.value_stride, pairs,
                             stride);
  return {keys, pairs, key_stride, stride, result.upcoming, upcoming};
}

void QueryBlock::add_tile(const Tile& tile, Stage& stage) {
  const bool masked = tile.count < kTileKeys || tile.first + tile.count > least_end_;
  const TileSpan span{static_cast<int32_t>(tile.first), static_cast<int32_t>(tile.count), masked};
  if (kind_ == Kind::kNarrow) return add_to_narrow(tile, span, stage);
  if (kind_ == Kind::kMatrices) return add_to_run(tile, span, stage);
  if (kind_ == Kind::kCodes) return add_codes(tile, span, stage);
  add_to_wide(tile, span, stage);
}

void QueryBlock::add_to_wide(const Tile& tile, TileSpan span, Stage& stage) {
  StagedTile rows = staged(tile, stage);
  rows.upcoming_count /= panels_.size();
  for (const Panel& panel : panels_) {
    (kind_ == Kind::kPairs ? kernels_->pairs->attend : kernels_->attend_wide)(panel, span, rows);
    rows.upcoming += rows.upcoming_count;
  }
}

void QueryBlock::add_codes(const Tile& tile, TileSpan span, Stage& stage) {
  const CodeKernels& codes = *kernels_->codes;
  const int64_t key_words = form_.keys.width / 4;
  const int64_t key_stride =
      stride_for(ceil_div(key_words, 16) * 16 + padded_width(form_.rope_width));
  const int64_t value_stride = stride_for(form_.values.width);
  float* const keys = stage.keys.reserve(kTileKeys * key_stride);
  float* const rope = keys + key_stride - padded_width(form_.rope_width);
  float* const values = stage.values.reserve(kTileKeys / 4 * value_stride);
  codes.stage_keys(tile.keys, tile.count, keys, key_stride);
  if (form_.rope_width) kernels_->stage(tile.rope, tile.count, rope, key_stride);
  codes.stage_values(tile.values, tile.count, form_.values.width, values, value_stride);

  const int64_t upcoming = list_upcoming(tile, stage.upcoming) / panels_.size();
  CodeTiles tiles{
      {keys, key_stride, tile.keys.scales, form_.keys.width, form_.key_group_width},
      {values, value_stride, tile.values.scales, tile.values.format.width, form_.value_group_width},
      {rope, nullptr, key_stride, 0, stage.upcoming.reserve(0), upcoming}};
  for (const Panel& panel : panels_) {
    codes.attend(panel, span, tiles);
    tiles.rope.upcoming += upcoming;
  }
}

void QueryBlock::add_to_run(const Tile& tile, TileSpan span, Stage& stage) {
  if (run_.span.count == 0) run_.span.first = span.first;
  kernels_->matrices->extend(panels_.data(), panels_.size(), staged(tile, stage), span.count, run_);
  for (int i = 0; run_.factors && i < kTileKeys; ++i) {
    const auto key = scale_and_bias(tile.keys, i), value = scale_and_bias(tile.values, i);
    run_.factors[run_.span.count + i] = {key[0], key[1], value[0], value[1]};
  }
  run_.span.count += span.count;
  run_.span.masked |= span.masked;
  if (run_.span.count == kRunKeys) finish_run();
}

void QueryBlock::finish_run() {
  if (run_.span.count > 0) kernels_->matrices->finish(panels_.data(), panels_.size(), run_);
  run_.span = {};
}

void QueryBlock::add_to_narrow(const Tile& tile, TileSpan span, Stage& stage) {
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

void QueryBlock::read(Stage& stage, const std::function<void(int64_t, Partial&)>& take) {
  finish_run();
  const bool by_row = kind_ == Kind::kNarrow || kind_ == Kind::kMatrices;
  const int64_t width = padded_width(form_.values.width), lanes = kernels_->lanes;
  float* const transposed = by_row ? nullptr : stage.rows.reserve(lanes * width);
  for (int64_t row = 0; row < rows_; ++row) {
    const Panel& panel = panels_[row / rows_per_panel_];
    const int64_t place = row % rows_per_panel_;
    if (!by_row && place % lanes == 0)
      kernels_->transpose(panel.sums + place, width, lanes, panel.rows, transposed, width);
    Partial partial{
        panel.peaks[place], 0,
        by_row ? panel.sums + place * panel.value_width : transposed + place % lanes * width};
    for (int64_t i = place; i < greater(panel.rows, lanes); i += panel.rows)
      partial.total += panel.totals[i];
    take(row, partial);
  }
}

}  // namespace npu_ops
