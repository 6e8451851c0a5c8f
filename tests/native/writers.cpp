#include <cmath>

#include "ops/indexer/prolog.h"
#include "ops/kv_cache/cache_writers.h"
#include "support.h"

namespace selftest {
namespace {

constexpr int64_t kPages = 2, kPageSize = 5, kTokens = 3;

void fill_slots(const Tensor& slots, Random& random) {
  for (int64_t i = 0; i < kTokens; ++i)
    set_integer(slots.at(i), slots.dtype, i == 1 ? -1 : 4 * i + random.between(0, 1));
}

std::vector<char> quantised_write(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const int64_t heads = random.between(1, 2), groups = random.between(1, 4);
  const DType stored = random.pick({DType::kInt8, DType::kFloat8, DType::kUInt8});
  const bool mxfp4 = stored == DType::kUInt8;
  const int64_t width = groups * (mxfp4 ? 32 : random.pick({1, 19, 128})),
                rope = random.pick({0, 5});
  const Owned cache(stored, {kPages, kPageSize, heads, mxfp4 ? width / 2 : width}, random);
  const Owned ropes(DType::kBFloat16, {kPages, kPageSize, heads, rope}, random);
  const Owned scales(
      mxfp4 ? DType::kE8M0 : random.pick({DType::kFloat32, DType::kFloat16, DType::kE8M0}),
      {kPages, kPageSize, heads, groups}, random);
  const Owned rows(random.pick({DType::kFloat32, DType::kBFloat16}), {kTokens, heads, width + rope},
                   random);
  const Owned slots(DType::kInt64, {kTokens}, random);
  fill_slots(slots, random);
  npu_ops::write_packed_cache(kernels, {cache, scales, rope ? Tensor{ropes} : Tensor{}}, slots,
                              rows, scales.dtype == DType::kE8M0 || random.one_in(2));
  std::vector<char> written = cache.bytes();
  for (const Owned* part : {&scales, &ropes})
    written.insert(written.end(), part->bytes().begin(), part->bytes().end());
  return written;
}

// Returns the queries and the written keys, decoded.
std::vector<double> prolog(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const bool hadamard = random.one_in(2), quantised = random.one_in(2);
  const int64_t width = hadamard ? random.pick({1, 4, 32, 128}) : random.pick({3, 37, 128});
  const int64_t heads = random.pick({1, 5}), pairs = random.between(0, width / 2);
  const DType given = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  const DType stored = quantised ? DType::kInt8 : DType::kFloat32;
  Owned query(given, {kTokens, heads, width}, random), key(given, {kTokens, width}, random);
  Owned weights(given, {kTokens, heads}, random), turn(given, {kTokens, pairs}, random);
  Owned norm(given, {width}, random);
  for (Owned* each : {&query, &key, &weights, &turn, &norm}) each->fill_factors(random);
  const Owned cache(stored, {kPages, kPageSize, 1, width}, random),
      slots(DType::kInt32, {kTokens}, random);
  const Owned scales(DType::kFloat32, {kPages, kPageSize, 1, 1}, random);
  const Owned out(stored, {kTokens, heads, width}, random, Owned::kContiguous);
  const Owned out_scales(DType::kFloat32, {kTokens, heads}, random, Owned::kContiguous);
  const Owned out_weights(DType::kFloat32, {kTokens, heads}, random, Owned::kContiguous);
  fill_slots(slots, random);
  npu_ops::indexer_prolog(
      kernels,
      {query, key, weights, turn, turn, norm, norm, cache, quantised ? Tensor{scales} : Tensor{},
       slots, 1e-6f, random.one_in(2), random.one_in(2), hadamard, false, out,
       quantised ? Tensor{out_scales} : Tensor{}, out_weights},
      2);

  std::vector<double> decoded;
  const int64_t page = slots.integer(2) / kPageSize, slot = slots.integer(2) % kPageSize;
  for (int64_t c = 0; c < width; ++c) {
    decoded.push_back(cache.value(page, slot, 0, c) * (quantised ? scales.value(page, slot) : 1));
    for (int64_t i = 0; i < kTokens * heads; ++i)
      decoded.push_back(out.value(i / heads, i % heads, c) *
                        (quantised ? out_scales.value(i / heads, i % heads) : 1));
  }
  return decoded;
}

}  // namespace

void check_writers(const Kernels& kernels, const Kernels& portable, uint32_t seed) {
  require(quantised_write(kernels, seed) == quantised_write(portable, seed),
          "written bytes differ from the portable path's");
  const auto found = prolog(kernels, seed), expected = prolog(portable, seed);
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < found.size(); ++i)  // a last bit can move a code by one step
    require(std::abs(found[i] - expected[i]) <= largest / 100,
            "a prolog differs from the portable path's");
}

}  // namespace selftest
