#include "ops/indexer/indexer.h"

#include <cmath>

#include "support.h"

namespace selftest {
namespace {

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const float& x, const float& y) {
    return std::memcmp(&x, &y, sizeof x) == 0;
  });
}

// To 11 significant bits, which is fp16's rounding over the range that these problems reach.
float rounded_as_half(float value) {
  int power;
  const float fraction = std::frexp(value, &power);
  return std::ldexp(std::nearbyint(fraction * 2048), power - 11);
}

// A ragged batch on random pages. Members are drawn in the order that they are declared.
struct Problem {
  explicit Problem(uint32_t seed) : random(seed) {
    query.fill_exact(random);
    key.fill_exact(random);
    for (Owned* factors : {&weights, &query_scale, &key_scale}) factors->fill_factors(random);
    for (int64_t request = 0; request < requests; ++request) {
      const int64_t length = random.one_in(2) ? capacity : random.between(0, capacity);
      set_integer(key_lens.at(request), integers, length);
      set_integer(query_lens.at(request), integers, request ? random.between(0, tokens) : tokens);
      for (int64_t entry = 0; entry * page_size < length; ++entry) {
        set_integer(table.at(request, entry), integers, random.between(0, pages - 1));
      }
      for (int64_t i = 0; i < 2 * tokens; ++i) {
        set_integer(ranges.at(request, i / 2, i % 2), integers, random.between(0, capacity + 5));
      }
    }
  }

  npu_ops::IndexerCall call() const {
    const npu_ops::BatchLayout layout{
        requests, {query_lens, {}}, {key_lens, table}, causal, ranged ? Tensor(ranges) : Tensor{}};
    return {layout, query,     weights, query_scale,
            key,    key_scale, ascend,  npu_ops::format_of(key.dtype)};
  }

  std::pair<int64_t, int64_t> visible(int64_t request, int64_t token) const {
    const int64_t later = query_lens.integer(request) - 1 - token;
    const int64_t end = later < 0 ? 0 : key_lens.integer(request) - (causal ? later : 0);
    if (!ranged) return {0, end};
    return {ranges.integer(request, token, 0), std::min(end, ranges.integer(request, token, 1))};
  }

  float score(int64_t request, int64_t token, int64_t position) const {
    const int64_t page = table.integer(request, position / page_size), slot = position % page_size;
    float total = 0;
    for (int64_t head = 0; head < heads; ++head) {
      double dot = 0;
      for (int64_t c = 0; c < width; ++c) {
        dot += query.value(request, token, head, c) * key.value(page, slot, 0, c);
      }
      const float active = std::max(dot, 0.0);
      const float weight = static_cast<float>(weights.value(request, token, head)) *
                           static_cast<float>(query_scale.value(request, token, head));
      total = ascend ? std::fma(rounded_as_half(weight), rounded_as_half(active), total)
                     : std::fma(weight, active, total);
    }
    return total * static_cast<float>(key_scale.value(page, slot));
  }

  Random random;
  const DType dtype = random.pick({DType::kInt8, DType::kInt8, DType::kInt8, DType::kFloat8,
                                   DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  const DType factors =
      random.pick({DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  const DType integers = random.pick({DType::kInt32, DType::kInt64});
  const bool ascend = dtype == DType::kInt8 && random.one_in(2);
  const bool causal = !random.one_in(3), ranged = random.one_in(4);
  const int64_t heads = random.pick<int64_t>({1, 3, 32, 64, random.between(1, 70)});
  const int64_t width = random.pick<int64_t>({1, 16, 128, 128, 530, random.between(1, 140)});
  const int64_t requests = random.between(1, 3), tokens = random.pick({1, 1, 2, 11});
  const int64_t page_size = random.pick({1, 7, 64, 128}), pages = random.between(1, 9);
  // As many keys as keep the work quick under an emulator.
  const int64_t most_keys =
      std::min<int64_t>(8000, 6'000'000 / (requests * tokens * heads * width));
  const int64_t capacity = (random.between(0, most_keys) / page_size + 1) * page_size;
  Owned query{dtype, {requests, tokens, heads, width}, random};
  Owned weights{factors, {requests, tokens, heads}, random};
  Owned query_scale{factors, {requests, tokens, heads}, random};
  Owned key{dtype, {pages, page_size, 1, width}, random};
  Owned key_scale{factors, {pages, page_size, 1}, random};
  Owned query_lens{integers, {requests}, random}, key_lens{integers, {requests}, random};
  Owned table{integers, {requests, capacity / page_size}, random};
  Owned ranges{integers, {requests, tokens, 2}, random};
};

void check_corruption_is_refused(const Kernels& kernels, Problem& problem) {
  const int64_t last = problem.requests - 1;
  Random& random = problem.random;
  if (problem.key_lens.integer(last) > 0 && random.one_in(2)) {
    const int64_t entry = random.between(0, problem.key_lens.integer(last) - 1) / problem.page_size;
    const int64_t page = random.pick<int64_t>({-1, problem.pages, INT32_MAX});
    set_integer(problem.table.at(last, entry), problem.integers, page);
  } else {
    const int64_t length = random.pick<int64_t>({-1, problem.capacity + 1, INT32_MIN});
    set_integer(problem.key_lens.at(last), problem.integers, length);
  }
  try {
    indexer_select(kernels, problem.call(), 4, true, nullptr, nullptr, 2);  // a write would crash
  } catch (const npu_ops::OutOfRange&) {
    return;
  }
  require(false, "a corrupt table or length was accepted");
}

}  // namespace

void check_indexer(const Kernels& kernels, const Kernels& portable, uint32_t seed) {
  Problem problem(seed);
  const int64_t rows = problem.requests * problem.tokens, capacity = problem.capacity;
  const int64_t k = problem.random.pick({1, 9, 300});
  const bool sorted = problem.random.one_in(2);
  const int threads = problem.random.between(1, 3);

  std::vector<float> scores(rows * capacity), portable_scores(rows * capacity), kept(rows * k);
  std::vector<int32_t> indices(rows * k);
  indexer_scores(kernels, problem.call(), capacity, scores.data(), threads);
  indexer_scores(portable, problem.call(), capacity, portable_scores.data(), 1);
  require(same_bits(scores, portable_scores), "the scores' bits differ from the portable path's");
  indexer_select(kernels, problem.call(), k, sorted, indices.data(), kept.data(), threads);

  for (int64_t row = 0; row < rows; ++row) {
    const int64_t request = row / problem.tokens, token = row % problem.tokens;
    const auto [start, end] = problem.visible(request, token);
    const float* const own = &scores[row * capacity];
    for (int64_t j = 0; j < capacity; ++j) {
      require((own[j] != -INFINITY) == (start <= j && j < end), "the wrong keys are visible");
    }
    for (int sample = 0; sample < 3 && start < end; ++sample) {
      const int64_t j = problem.random.between(start, end - 1);
      require(own[j] == problem.score(request, token, j), "a score differs from the formula");
    }
    const std::vector<int32_t> best = best_positions(own, start, end, k, sorted);
    for (int64_t i = 0; i < k; ++i) {
      require(indices[row * k + i] == best[i], "the wrong keys were selected");
      require(kept[row * k + i] == (best[i] < 0 ? -INFINITY : own[best[i]]), "a wrong kept score");
    }
  }
  check_corruption_is_refused(kernels, problem);
}

// Every 8-bit and 16-bit code as a key, in each channel of a word, against queries of 1 and -1.
void check_float_codes(const Kernels& kernels, bool flushes_bfloat16) {
  const std::pair<DType, int> ones[] = {
      {DType::kFloat8, 0x38}, {DType::kBFloat16, 0x3f80}, {DType::kFloat16, 0x3c00}};
  Random random(0);
  for (const auto& [dtype, one] : ones) {
    const int64_t codes = 1 << 8 * item_bytes(dtype), width = 4 / item_bytes(dtype);
    const Owned query(dtype, {1, 2, 1, width}, random), key(dtype, {1, codes, 1, width}, random);
    for (int64_t channel = 0; channel < width; ++channel) {
      for (int64_t c = 0; c < width; ++c) {
        set_integer(query.at(0, 0) + c * query.stride[3], dtype, one);
        set_integer(query.at(0, 1) + c * query.stride[3], dtype, one + codes / 2);
        for (int64_t j = 0; j < codes; ++j) {
          set_integer(key.at(0, j) + c * key.stride[3], dtype, c == channel ? j : 0);
        }
      }
      std::vector<float> scores(2 * codes);
      const npu_ops::IndexerCall call{{1, {}, {}, false, {}},       query, {}, {}, key, {}, false,
                                      npu_ops::format_of(key.dtype)};
      indexer_scores(kernels, call, codes, scores.data(), 1);
      for (int64_t j = 0; j < codes; ++j) {
        double value = key.value(0, j, 0, channel);
        if (flushes_bfloat16 && std::abs(value) < 0x1p-126) value = 0;
        const float plus = scores[j], minus = scores[codes + j];
        require(std::isnan(value) ? std::isnan(plus) && std::isnan(minus)
                                  : plus == std::max(value, 0.0) && minus == std::max(-value, 0.0),
                "a float code was misread");
      }
    }
  }
}

}  // namespace selftest
