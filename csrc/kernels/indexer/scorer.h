// Builds the indexer's table entry for one kind of key tile.
#pragma once

#include "kernels/indexer/limit.h"
#include "kernels/indexer/score.h"

namespace npu_ops {
namespace {

template <class Tile>
int64_t packed_query_bytes(const IndexerShape& shape) {
  return ceil_div(ceil_div(shape.heads, Tile::kGroupHeads) * Tile::group_bytes(shape.width), 64) *
         64;
}

template <class Tile>
constexpr Scorer make_scorer(int64_t widest = INT64_MAX, const Scorer* wider = nullptr) {
  return {packed_query_bytes<Tile>,
          Tile::bytes,
          Tile::pack_query,
          score<Tile>,
          run_at_limit<typename Tile::Dot>,
          widest,
          wider};
}

}  // namespace
}  // namespace npu_ops
