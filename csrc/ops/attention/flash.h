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
  // The queries are bfloat16 values, and keys, values and weights may be rounded to it.
  bool bfloat16_suffices;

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
  void add_tile(const Tile& tile, Stage& stage);
  // Calls take(row, its result) for each row.
  void read(Stage& stage, const std::function<void(int64_t, Partial&)>& take) const;

 private:
  void make_panels();
  void load_panel(const Panel& panel, int64_t first_row, Stage& stage, const Load& load);
  StagedTile staged(const Tile& tile, Stage& stage) const;

  const AttentionKernels* kernels_ = nullptr;
  const PairKernels* pairs_ = nullptr;  // if they are in use
  AttentionForm form_{};
  bool narrow_ = false;
  int64_t rows_ = 0, rows_per_panel_ = 0, least_end_ = 0;
  std::vector<Panel> panels_;
  Scratch<float> room_;
};

}  // namespace npu_ops
