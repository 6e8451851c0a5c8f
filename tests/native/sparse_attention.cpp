#include "ops/attention/sparse_attention.h"

#include <cmath>

#include "support.h"

namespace selftest {
namespace {

// Paged keys or values, as floats or as codes with scales.
class Rows {
 public:
  Rows(DType dtype, int64_t pages, int64_t page_size, int64_t heads, int64_t width, int64_t groups,
       Random& random)
      : items(dtype, {pages, page_size, heads, width}, random),
        scales_(random.pick({DType::kFloat32, DType::kFloat16}), {pages, page_size, heads, groups},
                random) {
    dtype == DType::kInt8 ? items.fill_exact(random) : items.fill_factors(random);
    scales_.fill_factors(random);
  }

  Tensor scales() const { return item_bytes(items.dtype) == 1 ? Tensor{scales_} : Tensor{}; }
  double value(int64_t page, int64_t slot, int64_t head, int64_t channel) const {
    const int64_t group = channel / (items.shape[3] / scales_.shape[3]);
    const double scale = scales().given() ? scales_.value(page, slot, head, group) : 1;
    return items.value(page, slot, head, channel) * scale;
  }

  Owned items;

 private:
  Owned scales_;
};

}  // namespace

void check_sparse_attention(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const DType floats = random.pick({DType::kFloat32, DType::kBFloat16, DType::kBFloat16});
  // Fast rounding has its own kernels only for many heads on int8 rows of whole blocks.
  const bool fast = seed % 5 == 1;
  const DType stored =
      fast ? DType::kInt8
           : random.pick({floats, floats, DType::kFloat16, DType::kInt8, DType::kFloat8});
  const int64_t groups = random.between(1, 2);
  const int64_t width = groups * (fast ? random.pick({32, 64}) : random.pick({1, 19, 32}));
  const int64_t heads = random.between(1, 2);
  const int64_t group = fast ? random.pick({9, 17, 40, 70}) : random.pick({1, 3, 6, 17, 40});
  const int64_t rope = random.pick({5, 32}), queries = random.between(1, 2);
  const int64_t k = seed % 6 == 0 ? 600 : random.pick({1, 9, 70});
  const int64_t pages = 3, page_size = random.pick({1, 7}),
                length = random.between(1, 5 * page_size);
  const Rows keys(stored, pages, page_size, heads, width, groups, random);
  const Rows ropes(floats, pages, page_size, heads, rope, 1, random);
  const Rows others(stored, pages, page_size, heads, groups * (fast ? 96 : random.pick({9, 48})),
                    groups, random);
  const Rows& values = random.one_in(2) ? keys : others;
  const int64_t value_width = values.items.shape[3];

  const Owned table(DType::kInt32, {1, 5}, random), lens(DType::kInt64, {1}, random);
  for (int64_t i = 0; i * page_size < length; ++i)
    set_integer(table.at(0, i), table.dtype, random.between(0, pages - 1));
  set_integer(lens.data, lens.dtype, length);
  const Owned indices(random.pick({DType::kInt32, DType::kInt64}), {1, queries, heads, k}, random);
  const auto entry = [&](int64_t token, int64_t head, int64_t i) {
    return indices.at(0, token, head) + i * indices.stride[3];
  };
  for (int64_t i = 0; i < queries * heads * k; ++i)
    set_integer(entry(i / k / heads, i / k % heads, i % k), indices.dtype,
                random.between(-1, length - 1));
  Owned query(floats, {1, queries, heads * group, width}, random);
  Owned query_rope(floats, {1, queries, heads * group, rope}, random);
  query.fill_factors(random);
  query_rope.fill_factors(random);
  const Owned out(floats, {1, queries, heads * group, value_width}, random, Owned::kContiguous);
  const Owned lse(DType::kFloat32, {1, queries, heads * group}, random, Owned::kContiguous);
  const double unit = stored == DType::kInt8 ? 100 : 1;
  const npu_ops::SparseCall call{{{1, {}, {lens, table}, true, {}},
                                  keys.items,
                                  ropes.items,
                                  values.items,
                                  keys.scales(),
                                  values.scales(),
                                  indices},
                                 query,
                                 query_rope,
                                 {},
                                 static_cast<float>(0.05 / unit),
                                 out,
                                 lse,
                                 {},
                                 fast};
  npu_ops::sparse_attention(kernels, call, random.between(1, 3));

  const double tolerance = floats == DType::kFloat32 && !fast ? 1e-4 : 5e-2;
  for (int64_t row = 0; row < queries * heads * group; ++row) {
    const int64_t token = row / (heads * group), head = row % (heads * group), kv = head / group;
    std::vector<double> counts(length), sums(value_width);
    for (int64_t i = 0; i < k; ++i) {
      const int64_t position = indices.integer_at(entry(token, kv, i));
      if (position >= 0 && position <= length - queries + token) ++counts[position];
    }
    double total = 0;
    for (int64_t position = 0; position < length; ++position) {
      if (counts[position] == 0) continue;
      const int64_t page = table.integer(0, position / page_size), slot = position % page_size;
      double logit = 0;
      for (int64_t c = 0; c < width; ++c)
        logit += query.value(0, token, head, c) * keys.value(page, slot, kv, c);
      for (int64_t c = 0; c < rope; ++c)
        logit += query_rope.value(0, token, head, c) * ropes.value(page, slot, kv, c);
      const double weight = counts[position] * std::exp(logit * call.scale);
      total += weight;
      for (int64_t c = 0; c < value_width; ++c) sums[c] += weight * values.value(page, slot, kv, c);
    }
    const double found = lse.value(0, token, head);
    require(total ? std::abs(found - std::log(total)) < tolerance : found == -INFINITY,
            "wrong lse");
    for (int64_t c = 0; c < value_width; ++c) {
      const double error = out.value(0, token, head, c) - (total ? sums[c] / total : 0);
      require(std::abs(error) < 4 * unit * tolerance, "a wrong sparse attention");
    }
  }

  set_integer(entry(queries - 1, heads - 1, k - 1), indices.dtype,
              random.pick<int64_t>({-2, length}));
  try {
    npu_ops::sparse_attention(kernels, call, 1);
  } catch (const npu_ops::OutOfRange&) {
    return;
  }
  require(false, "a bad position was accepted");
}

}  // namespace selftest
