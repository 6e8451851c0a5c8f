#include "ops/quantisation/dequantise.h"

#include <vector>

#include "core/huge_pages.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/quantisation/tiling.h"

namespace npu_ops {
namespace {

struct alignas(64) Worker {
  Scratch<float> scales;
  Scratch<char> codes;
};

void decode_tile(const Kernels& kernels, const DequantiseCall& call, const TilePlace& place,
                 Worker& worker) {
  const Tensor &codes = call.codes, &scales = call.scales;
  const int64_t columns = place.columns.count, blocks = ceil_div(columns, call.block_columns);
  const int64_t scale_offset = place.columns.first / call.block_columns * scales.stride[3];
  float* const row_scales = worker.scales.reserve(blocks);
  for (int64_t i = 0; columns > 0 && i < place.rows.count; ++i) {
    const int64_t row = place.rows.first + i;
    if (i == 0 || row % call.block_rows == 0) {
      kernels.widen(scales.at(place.a, place.b, row / call.block_rows) + scale_offset,
                    scales.stride[3], scales.dtype, blocks, row_scales);
    }
    const char* source = place.in(codes) + i * codes.stride[2];
    if (codes.stride[3] != 1) {
      char* const gathered = worker.codes.reserve(columns);
      for (int64_t j = 0; j < columns; ++j) gathered[j] = source[j * codes.stride[3]];
      source = gathered;
    }
    kernels.decode_row({source, codes.dtype, columns, call.block_columns, row_scales},
                       call.out.dtype, place.in(call.out) + i * call.out.stride[2]);
  }
}

}  // namespace

void dequantise(const Kernels& kernels, const DequantiseCall& call, int threads) {
  prefer_huge_pages(call.out);
  const Tiling tiling(call.codes, 1, call.block_columns);
  std::vector<Worker> workers(threads);
  parallel_for(tiling.tasks(), threads, [&](int64_t task, int worker) {
    const auto [first, count] = tiling.tiles_of(task);
    for (int64_t tile = first; tile < first + count; ++tile) {
      decode_tile(kernels, call, tiling.place(tile), workers[worker]);
    }
  });
}

}  // namespace npu_ops
