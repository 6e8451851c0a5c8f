// Builds an ISA's table of kernels. Include the ISA's primitives first; docs/extending.md lists
// them.
#pragma once

#include "kernels/attention/attend_narrow.h"
#include "kernels/attention/attend_wide.h"
#include "kernels/attention/stage.h"
#include "kernels/common/widen.h"
#include "kernels/indexer/limit.h"
#include "kernels/indexer/rope.h"
#include "kernels/indexer/score.h"
#include "kernels/indexer/select.h"
#include "kernels/kv_cache/row_codec.h"
#include "kernels/quantisation/decode.h"
#include "kernels/quantisation/encode.h"
#include "kernels/quantisation/measure.h"
#include "kernels/quantisation/scale_rule.h"

namespace npu_ops {
namespace {

template <class Tile>
int64_t packed_query_bytes(const IndexerShape& shape) {
  return ceil_div(ceil_div(shape.heads, kHeadGroup) * Tile::group_bytes(shape.width), 64) * 64;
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

template <class Float8 = Float8Format, class BFloat16 = BFloat16Format>
constexpr Kernels make_kernels(const Scorer& int8, const PairKernels* pairs = nullptr) {
  Kernels kernels{
      {},
      widen,
      shortlist,
      count_above,
      measure_blocks,
      scale_blocks,
      encode_blocks,
      decode_row,
      {kLanes, kWidestPanelVectors * kLanes, encode_rows, decode_cached_row, rotate, narrow,
       stage<Float32Writer>, attend_narrow, attend_wide<Float32Words>, transpose, pairs},
      rotate_index_rows};
  const auto scorer = [&](FormatId id) -> Scorer& { return kernels.scorers[static_cast<int>(id)]; };
  scorer(FormatId::kInt8) = int8;
  scorer(FormatId::kFloat8) = make_scorer<KeyTile<Float8>>();
  scorer(FormatId::kBFloat16) = make_scorer<KeyTile<BFloat16>>();
  scorer(FormatId::kFloat16) = make_scorer<KeyTile<Float16Format>>();
  scorer(FormatId::kFloat32) = make_scorer<KeyTile<Float32Format>>();
  return kernels;
}

}  // namespace
}  // namespace npu_ops
