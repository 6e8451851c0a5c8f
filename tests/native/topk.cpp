#include "ops/indexer/topk.h"

#include <algorithm>

#include "support.h"

namespace selftest {

void check_topk(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const DType dtype = random.pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  const int64_t rows = random.between(1, 3);
  const int64_t n = random.between(0, random.pick({20, 300, 20000}));
  const int64_t k = random.pick<int64_t>({0, 1, 50, 2048, n, n + 1});
  const bool sorted = random.one_in(2);
  const Owned scores(dtype, {rows, n}, random), lengths(DType::kInt32, {rows}, random);

  // Fewer free bits give clusters and ties; with none, all scores are equal.
  const uint32_t free = random.pick({~0u, 0xfffu, 0x80008003u, 0u});
  const uint32_t fixed = random.pick({0u, 0x7f807f80u, random.bits()});
  for (int64_t row = 0; row < rows; ++row) {
    set_integer(lengths.at(row), DType::kInt32, row ? random.between(0, n) : n);
    for (int64_t j = 0; j < n; ++j) {
      set_integer(scores.at(row, j), dtype, fixed ^ (random.bits() & free));
    }
  }

  std::vector<int32_t> indices(rows * k);
  npu_ops::topk(kernels, {scores, lengths, k, sorted, indices.data()}, random.between(1, 3));
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<float> values(lengths.integer(row));
    for (size_t j = 0; j < values.size(); ++j) values[j] = scores.value(row, j);
    const auto best = best_positions(values.data(), 0, values.size(), k, sorted);
    require(std::equal(best.begin(), best.end(), indices.begin() + row * k), "a wrong top-k");
  }
}

}  // namespace selftest
