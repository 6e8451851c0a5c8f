// Flash attention over any list of cached rows, a tile at a time.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "isa/kernels.h"

namespace npu_ops {

// One query's attention over some of its keys. Partials over different keys merge into one.
struct Partial {
  float peak, total;  // the largest logit, in powers of two, and the weights' sum beside it
  float* sums;        // [padded value width]

  void merge(const Partial& other, int64_t width);
  // Writes the attention's output, which is zero if there was no key, and overwrites `sums`.
  void finish(const Kernels& kernels, RowFormat values, DType dtype, char* out);
};

// One thread's room for decoded tiles.
struct Stage {
  Scratch<float> keys, values;
};

// Queries that attend to the same rows, each up to its own position.
class QueryBlock {
 public:
  // Forgets all queries and keys.
  void reset(const Kernels& kernels, int64_t rows, RowFormat keys, RowFormat values);
  // `query` has the keys' padded width, and is overwritten.
  void set_query(int64_t row, float* query, float scale, int32_t end);
  void add_tile(int32_t first, int32_t count, TileRows keys, TileRows values, Stage& stage);
  void read(int64_t row, Partial& partial) const;

 private:
  const AttentionKernels* kernels_ = nullptr;
  bool narrow_ = false, rotated_keys_ = false;
  int64_t rows_per_panel_ = 0;
  int32_t least_end_ = 0;
  std::vector<Panel> panels_;
  Scratch<float> room_;
};

}  // namespace npu_ops
