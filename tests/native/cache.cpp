#include <cmath>

#include "ops/attention/attend.h"
#include "ops/kv_cache/row_codec.h"
#include "support.h"

namespace selftest {
namespace {

using npu_ops::FormatId;

// One side of a cache: its pages, and what they decode to.
class Side {
 public:
  Side(const Kernels& kernels, const Kernels& portable, int64_t pages, int64_t page_size,
       int64_t heads, int64_t width, bool for_matrices, Random& random)
      : codec(for_matrices
                  ? random.pick({FormatId::kBFloat16, FormatId::kInt8Affine})
                  : random.pick({FormatId::kFloat32, FormatId::kFloat16, FormatId::kBFloat16,
                                 FormatId::kInt8Affine, FormatId::kTq3, FormatId::kTq4})),
        source_(dtype_of(codec), {pages * page_size, heads, width}, random,
                is_plain() ? Owned::kContiguous : Owned::kSomeGaps),
        decoded_(DType::kFloat32, {pages * page_size, heads, width}, random, Owned::kContiguous) {
    source_.fill_factors(random);
    const int64_t bytes = npu_ops::row_bytes({codec, width});
    stored = {source_.data,
              DType::kUInt8,
              {pages, page_size, heads, bytes},
              {page_size * heads * bytes, heads * bytes, bytes, 1}};
    if (is_plain()) return;

    encoded_.resize(pages * page_size * heads * bytes);
    stored.data = encoded_.data();
    std::vector<char> expected(encoded_.size());
    npu_ops::encode_rows(kernels, source_, codec, encoded_.data(), 2);
    npu_ops::encode_rows(portable, source_, codec, expected.data(), 1);
    require(encoded_ == expected, "encoded bytes differ from the portable path's");
    npu_ops::decode_rows(portable, encoded_.data(), codec, decoded_, 1);
    expected = decoded_.bytes();
    npu_ops::decode_rows(kernels, encoded_.data(), codec, decoded_, 2);
    require(decoded_.bytes() == expected, "decoded values differ from the portable path's");
  }

  double value(int64_t slot, int64_t head, int64_t channel) const {
    if (is_plain()) return source_.value(slot, head, channel);
    return *reinterpret_cast<const float*>(decoded_.at(slot, head, channel));
  }

  const FormatId codec;
  Tensor stored;

 private:
  static DType dtype_of(FormatId codec) {
    if (codec == FormatId::kFloat16) return DType::kFloat16;
    return codec == FormatId::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
  }
  bool is_plain() const { return codec < FormatId::kInt8Affine; }

  Owned source_, decoded_;
  std::vector<char> encoded_;
};

}  // namespace

void check_cache(const Kernels& kernels, const Kernels& portable, uint32_t seed) {
  Random random(seed);
  const int64_t width = random.pick({1, 32, 37, 64, 96}), heads = random.between(1, 2);
  // Many bfloat16 queries on rows that bfloat16 holds exactly go to AMX's matrices.
  const bool for_matrices = seed % 5 == 0;
  const int64_t group = random.pick({1, 2, 3, 4}),
                queries = for_matrices ? random.between(9, 17) : random.pick({1, 1, 1, 2, 5, 17});
  const int64_t page_size = random.pick({1, 7, 64}), pages = random.between(1, 3);
  const int64_t length = random.between(0, seed % 25 == 0 ? 3000 : 150);
  const Side keys(kernels, portable, pages, page_size, heads, width, for_matrices, random);
  const Side values(kernels, portable, pages, page_size, heads, width, for_matrices, random);
  const Owned table(DType::kInt32, {npu_ops::ceil_div(length, page_size)}, random);
  const Owned lengths(DType::kInt64, {1}, random);
  set_integer(lengths.data, lengths.dtype, length);
  for (int64_t i = 0; i < table.shape[0]; ++i)
    set_integer(table.at(i), table.dtype, random.between(0, pages - 1));
  Owned query(for_matrices ? DType::kBFloat16 : DType::kFloat32, {queries, heads * group, width},
              random);
  query.fill_factors(random);
  const Owned out(DType::kFloat32, {queries, heads * group, width}, random, Owned::kContiguous);
  const npu_ops::AttendCall call{query, keys.stored, values.stored, keys.codec,        values.codec,
                                 table, lengths,     0.125f,        !random.one_in(3), out};
  npu_ops::attend(kernels, call, random.between(1, 3));

  // Pages repeat, so each slot's weight is counted as often as it is seen.
  for (int64_t row = 0; row < queries * heads * group; ++row) {
    const int64_t token = row / (heads * group), head = row % (heads * group);
    std::vector<double> weights(pages * page_size);
    for (int64_t i = 0; i < (call.causal ? length - queries + token + 1 : length); ++i) {
      ++weights[table.integer(i / page_size) * page_size + i % page_size];
    }
    std::vector<double> asked(width), sums(width);
    for (int64_t c = 0; c < width; ++c) asked[c] = query.value(token, head, c) * call.scale;
    double total = 1e-300;
    for (size_t slot = 0; slot < weights.size(); ++slot) {
      if (weights[slot] == 0) continue;
      double logit = 0;
      for (int64_t c = 0; c < width; ++c) logit += asked[c] * keys.value(slot, head / group, c);
      total += weights[slot] *= std::exp(logit);
      for (int64_t c = 0; c < width; ++c)
        sums[c] += weights[slot] * values.value(slot, head / group, c);
    }
    for (int64_t c = 0; c < width; ++c) {
      require(std::abs(out.value(token, head, c) - sums[c] / total) < 1e-4, "a wrong attention");
    }
  }

  if (length == 0) return;
  set_integer(table.at(table.shape[0] - 1), table.dtype, random.pick<int64_t>({-1, pages}));
  try {
    npu_ops::attend(kernels, call, 1);
  } catch (const npu_ops::OutOfRange&) {
    return;
  }
  require(false, "a bad page was accepted");
}

}  // namespace selftest
