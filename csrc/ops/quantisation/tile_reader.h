// Hands the kernels a tile of quantisation's input: in place, or staged as fp32 where the values
// are strided or smoothed.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "ops/quantisation/quantise.h"
#include "ops/quantisation/tiling.h"

namespace npu_ops {

class TileReader {
 public:
  // One for each thread.
  struct Buffers {
    Scratch<float> staged, band, smooth;
  };

  // Throws OutOfRange for bad group ends.
  TileReader(const Kernels& kernels, const QuantiseCall& call);

  BlockTile read(const TilePlace& place, const TilePlace& next, Buffers& buffers) const;

 private:
  void stage_by_columns(const BlockTile& tile, float* staged, Buffers& buffers) const;
  void smooth(const TilePlace& place, float* staged, Buffers& buffers) const;

  const Kernels& kernels_;
  const QuantiseCall& call_;
  const std::vector<int64_t> group_ends_;
};

}  // namespace npu_ops
