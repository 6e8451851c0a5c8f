#include "ops/indexer/topk.h"

#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "ops/indexer/selector.h"

namespace npu_ops {
namespace {

constexpr int64_t kScoresPerTask = 1 << 15;

struct alignas(64) Worker {
  Selector selector;
  Scratch<float> widened;
};

}  // namespace

void topk(const Kernels& kernels, const TopkCall& call, int threads) {
  const Tensor& scores = call.scores;
  const int64_t rows = scores.shape[0], width = scores.shape[1];
  std::vector<int64_t> lengths(rows, width);
  for (int64_t row = 0; call.lengths.given() && row < rows; ++row) {
    lengths[row] = call.lengths.integer(row);
    if (lengths[row] < 0 || lengths[row] > width) throw OutOfRange("a length is out of range");
  }

  const bool read_in_place = scores.dtype == DType::kFloat32 && scores.stride[1] == sizeof(float);
  const int64_t rows_per_task = std::max<int64_t>(1, kScoresPerTask / (width + call.k + 1));
  std::vector<Worker> workers(threads);
  parallel_for((rows + rows_per_task - 1) / rows_per_task, threads, [&](int64_t task, int index) {
    Worker& worker = workers[index];
    const int64_t last = std::min(rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < last; ++row) {
      int32_t* const indices = call.indices + row * call.k;
      const int64_t length = lengths[row];
      int64_t found = 0;
      if (length > 0) {
        const float* values = reinterpret_cast<const float*>(scores.at(row));
        if (!read_in_place) {
          float* const widened = worker.widened.reserve(length);
          kernels.widen(scores.at(row), scores.stride[1], scores.dtype, length, widened);
          values = widened;
        }
        found = worker.selector.select(kernels, values, length, call.k, call.sorted, indices);
      }
      std::fill(indices + found, indices + call.k, -1);
    }
  });
}

}  // namespace npu_ops
