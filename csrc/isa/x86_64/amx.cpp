// flags: -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c
#include "isa/x86_64/amx_attention.h"
#include "isa/x86_64/amx_indexer.h"

namespace npu_ops {
namespace {

void stage_exactly(const TileRows& tile, int64_t count, float* out, int64_t stride) {
  if (tile.format.id == FormatId::kBFloat16) return stage<BFloat16Writer>(tile, count, out, stride);
  stage_with<Int8CodeReader, BFloat16Writer, false>(tile, count, out, stride);
}

constexpr MatrixKernels kMatrices{stage<BFloat16Writer>, stage_exactly, extend_run, finish_run};

}  // namespace

extern constexpr Upgrade kAmx{make_matrix_scorer<StoredFormat<Int8MatrixDot, 1>>(),
                              make_matrix_scorer<Float8AsBFloat16Format<BFloat16MatrixDot>>(),
                              make_matrix_scorer<StoredFormat<BFloat16MatrixDot, 2>>(), nullptr,
                              &kMatrices};

}  // namespace npu_ops
