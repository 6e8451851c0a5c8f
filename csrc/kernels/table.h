// Builds an ISA's table of kernels. Include the ISA's primitives first;
// docs/development/extending.md lists them.
#pragma once

#include "formats/mxfp4.h"
#include "kernels/attention/attend_narrow.h"
#include "kernels/attention/attend_wide.h"
#include "kernels/attention/stage.h"
#include "kernels/common/transpose.h"
#include "kernels/common/widen.h"
#include "kernels/compression/pool.h"
#include "kernels/compression/sines.h"
#include "kernels/indexer/rope.h"
#include "kernels/indexer/scorer.h"
#include "kernels/indexer/select.h"
#include "kernels/kv_cache/row_codec.h"
#include "kernels/quantisation/decode.h"
#include "kernels/quantisation/encode.h"
#include "kernels/quantisation/measure.h"
#include "kernels/quantisation/scale_rule.h"

namespace npu_ops {
namespace {

constexpr Kernels make_kernels(const Scorer& int8) {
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
       stage<Float32Writer>, attend_narrow, attend_wide<Float32Words>, transpose},
      rotate_index_rows,
      {encode_mxfp4, mxfp4_to_int8, mxfp4_to_float},
      add_to_pool,
      normalise_pool,
      sines_and_cosines};
  const auto scorer = [&](FormatId id) -> Scorer& { return kernels.scorers[static_cast<int>(id)]; };
  scorer(FormatId::kInt8) = int8;
  scorer(FormatId::kFloat8) = make_scorer<KeyTile<Float8Format>>();
  scorer(FormatId::kBFloat16) = make_scorer<KeyTile<BFloat16Format>>();
  scorer(FormatId::kFloat16) = make_scorer<KeyTile<Float16Format>>();
  scorer(FormatId::kFloat32) = make_scorer<KeyTile<Float32Format>>();
  return kernels;
}

}  // namespace
}  // namespace npu_ops
