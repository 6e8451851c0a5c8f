// Flash attention over any list of cached rows, a tile at a time.
#pragma once

#include <functional>
#include <vector>

#include "ops/attention/partial.h"

namespace npu_ops {

struct AttentionForm {
  RowFormat keys;
  int64_t rope_width;  // of a second part of each key, or 0
  RowFormat values;
  float scale;
  // The queries are bfloat16 values; and keys, values and weights may be rounded to it.
  bool bfloat16_queries, bfloat16_suffices;
  // Queries and weights may be rounded to 8 bits if these are set: the channels that share a scale,
  // in int8 rows of whole blocks.
  int64_t key_group_width = 0, value_group_width = 0;

  // A query's rope part starts at padded_width(keys.width).
  int64_t query_width() const { return padded_width(keys.width) + padded_width(rope_width); }
};

struct Tile {
  int64_t first, count;  // positions
  TileRows keys, rope, values;
  bool values_are_keys;  // or their first channels
};

// One thread's working memory.
struct Stage {
  Scratch<float> keys, values, pairs, rows;
  Scratch<const char*> upcoming;
};

// Queries that attend to the same rows, each up to its own position.
class QueryBlock {
 public:
  // load(row, query) fills a zeroed query, and returns how many positions it sees.
  using Load = std::function<int64_t(int64_t, float*)>;

  void reset(const Kernels& kernels, const AttentionForm& form, int64_t rows, Stage& stage,
             const Load& load);
  // Tiles come in order, and only the last may be short.
  void add_tile(const Tile& tile, Stage& stage);
  // Calls take(row, its result) for each row.
  void read(Stage& stage, const std::function<void(int64_t, Partial&)>& take);

 private:
  // How the panels multiply. docs/development/cpu-kernels.md describes each.
  enum class Kind { kNarrow, kWide, kPairs, kMatrices, kCodes };

  Kind choose_kind() const;
  bool in_bfloat16() const { return kind_ == Kind::kPairs || kind_ == Kind::kMatrices; }
  void make_panels();
  void load_panel(const Panel& panel, int64_t first_row, Stage& stage, const Load& load);
  StageRows stage_function() const;
  StagedTile staged(const Tile& tile, Stage& stage) const;
  void add_to_narrow(const Tile& tile, TileSpan span, Stage& stage);
  void add_to_wide(const Tile& tile, TileSpan span, Stage& stage);
  void add_codes(const Tile& tile, TileSpan span, Stage& stage);
  void add_to_run(const Tile& tile, TileSpan span, Stage& stage);
  void finish_run();

  const AttentionKernels* kernels_ = nullptr;
  AttentionForm form_{};
  Kind kind_ = Kind::kNarrow;
  Run run_{};
  int64_t rows_ = 0, rows_per_panel_ = 0, least_end_ = 0;
  std::vector<Panel> panels_;
  Scratch<float> room_, run_room_;
  Scratch<RowFactors> factors_;
};

}  // namespace npu_ops
