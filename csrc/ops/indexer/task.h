// A share of the indexer's scoring, which one thread takes.
#pragma once

#include "ops/indexer/indexer.h"

namespace npu_ops {

// Neighbouring rows of one request share each key load, up to this many.
constexpr int kGroupRows = 8;

// Rows [first_row, first_row + rows) against their request's keys [start, end).
struct ScoringTask {
  int64_t first_row;
  int rows;
  int64_t start, end;

  // Lists the rows that see any of those keys, and returns how many do. Row i has its packed query
  // at queries + i * query_bytes, and the scores of all its visible keys at destinations[i].
  int list_rows(const Batch& batch, const char* queries, int64_t query_bytes,
                float* const* destinations, RowInSpan* listed) const {
    int seeing = 0;
    for (int i = 0; i < rows; ++i) {
      const Row& row = batch.rows()[first_row + i];
      const int64_t first = std::max(row.start, start), last = std::min(row.end, end);
      if (first >= last) continue;
      listed[seeing++] = {queries + i * query_bytes, first - start, last - start,
                          destinations[i] + (first - row.start)};
    }
    return seeing;
  }
};

}  // namespace npu_ops
