// DeepSeek-V4's kernels, each against its formula.
#include <cmath>
#include <numeric>

#include "ops/attention/compressed_attention.h"
#include "ops/compression/compress.h"
#include "ops/indexer/indexer.h"
#include "support.h"

namespace selftest {
namespace {

// One request's table, which names pages 1 to `count` backwards.
struct Table : Owned {
  Table(int64_t count, Random& random) : Owned(DType::kInt32, {1, count}, random) {
    for (int64_t i = 0; i < count; ++i) set_integer(at(0, i), dtype, count - i);
  }
};

struct Length : Owned {
  Length(int64_t length, Random& random) : Owned(DType::kInt64, {1}, random) {
    set_integer(data, dtype, length);
  }
};

// fp8 channels with e8m0 scales, and then rope channels, on one request's pages.
struct PackedRows {
  PackedRows(int64_t rows, int64_t page_size, int64_t width, int64_t rope_width, Random& random)
      : table(rows / page_size + 1, random),
        values(DType::kFloat8, {table.shape[1] + 1, page_size, 1, width}, random),
        scales(DType::kE8M0, {table.shape[1] + 1, page_size, 1, 2}, random),
        rope(DType::kBFloat16, {table.shape[1] + 1, page_size, 1, rope_width}, random) {
    for (Owned* part : {&values, &scales, &rope}) part->fill_factors(random);
  }

  std::vector<double> row(int64_t position) const {
    const int64_t page = table.integer(0, position / values.shape[1]);
    const int64_t slot = position % values.shape[1], width = values.shape[3];
    std::vector<double> channels;
    for (int64_t c = 0; c < width; ++c)
      channels.push_back(values.value(page, slot, 0, c) *
                         scales.value(page, slot, 0, 2 * c / width));
    for (int64_t c = 0; c < rope.shape[3]; ++c) channels.push_back(rope.value(page, slot, 0, c));
    return channels;
  }

  Table table;
  Owned values, scales, rope;
};

double mxfp4_value(const Owned& values, const Owned& scales, int64_t row, int64_t head, int64_t c) {
  constexpr double kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int code = values.at(0, row, head)[c / 2 * values.stride[3]] >> c % 2 * 4;
  return kSizes[code & 7] * (code & 8 ? -1 : 1) * scales.value(0, row, head, c / 32);
}

}  // namespace

void check_sines(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const int64_t count = npu_ops::padded_width(random.between(1, 70));
  const float position = random.between(0, int64_t{1} << random.pick({3, 17, 26, 31}));
  std::vector<float> frequencies(count), sines(count), cosines(count);
  for (float& frequency : frequencies) frequency = random.between(-100000, 100000) / 1e5f;
  if (random.one_in(4)) frequencies[random.between(0, count - 1)] = random.pick({1e20f, NAN});
  kernels.sines_and_cosines(position, frequencies.data(), count, sines.data(), cosines.data());

  const auto agree = [](double found, double wanted) {
    return std::isnan(wanted) ? std::isnan(found) : std::abs(found - wanted) < 1.5e-7;
  };
  for (int64_t i = 0; i < count; ++i) {
    const double angle = position * frequencies[i];
    require(agree(sines[i], std::sin(angle)), "a wrong sine");
    require(agree(cosines[i], std::cos(angle)), "a wrong cosine");
  }
}

void check_compress(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const int64_t width = random.pick({1, 19, 32, 96}), series = random.between(1, 2);
  const int64_t ratio = random.pick({1, 4, 11}), tokens = random.between(ratio, 3 * ratio + 2);
  const int64_t channels = series * width, page_size = random.pick({1, 5});
  const DType dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  Owned values(dtype, {1, tokens, channels}, random), logits(dtype, {1, tokens, channels}, random);
  Owned bias(random.pick({dtype, DType::kFloat32}), {ratio, channels}, random);
  Owned weight(dtype, {width}, random), inv_freq(dtype, {random.between(0, width / 2)}, random);
  for (Owned* each : {&values, &logits, &bias, &weight, &inv_freq}) each->fill_factors(random);
  const Table table((tokens + page_size - 1) / page_size, random);
  const Owned state(DType::kFloat32, {table.shape[1] + 1, page_size, 2 * channels}, random);
  const Owned cache(DType::kFloat32, {table.shape[1] + 1, page_size, 1, width}, random);

  const auto add = [&](int64_t start, int64_t end) {
    const Length length(end, random);
    npu_ops::CompressCall call{{},     length,   table, table,           values, logits, bias,
                               weight, inv_freq, state, {cache, {}, {}}, 0.1f,   false,  false};
    for (Tensor* part : {&call.values, &call.logits}) {
      part->data = part->at(0, start);
      part->shape[1] = end - start;
    }
    npu_ops::compress(kernels, call, 2);
  };
  const int64_t cut = random.between(0, tokens - 1);
  add(0, cut);
  add(cut, tokens);

  for (int64_t entry = 0; entry < tokens / ratio; ++entry) {
    std::vector<double> row(width);
    double squares = 0;
    for (int64_t c = 0; c < width; ++c) {
      double total = 0;
      for (int64_t t = std::max<int64_t>(entry + 1 - series, 0) * ratio; t < (entry + 1) * ratio;
           ++t) {
        const int64_t column = t / ratio == entry ? channels - width + c : c;
        const double share = std::exp(logits.value(0, t, column) + bias.value(t % ratio, column));
        row[c] += share * values.value(0, t, column);
        total += share;
      }
      row[c] /= total;
      squares += row[c] * row[c];
    }
    for (int64_t c = 0; c < width; ++c)
      row[c] *= weight.value(c) / std::sqrt(squares / width + 0.1);
    for (int64_t pair = 0; pair < inv_freq.shape[0]; ++pair) {
      double* const x = &row[width - 2 * (inv_freq.shape[0] - pair)];
      const double angle = entry * ratio * inv_freq.value(pair), a = x[0], b = x[1];
      x[0] = a * std::cos(angle) - b * std::sin(angle);
      x[1] = b * std::cos(angle) + a * std::sin(angle);
    }
    for (int64_t c = 0; c < width; ++c) {
      const double found =
          cache.value(table.integer(0, entry / page_size), entry % page_size, 0, c);
      require(std::abs(found - row[c]) < 1e-4, "a wrong compressed entry");
    }
  }

  set_integer(table.at(0, table.shape[1] - 1), table.dtype, state.shape[0]);
  try {
    add(cut, tokens);
  } catch (const npu_ops::OutOfRange&) {
    return;
  }
  require(false, "a bad page of state was accepted");
}

void check_compressed_attention(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const int64_t split = random.pick({6, 64}), width = split + random.pick({3, 32});
  const int64_t heads = random.pick({1, 6, 20}), page_size = random.pick({1, 7});
  const int64_t tokens = random.pick({1, 9, 400}), size = random.pick({1, 70});
  const PackedRows window(tokens, page_size, split, width - split, random);
  const PackedRows entries(tokens / 2, page_size, split, width - split, random);
  const Length length(tokens, random);
  Owned query(random.pick({DType::kFloat32, DType::kBFloat16}), {1, 1, heads, width}, random);
  Owned sinks(DType::kFloat32, {heads}, random);
  query.fill_factors(random);
  sinks.fill_factors(random);
  const Owned out(query.dtype, {1, 1, heads, width}, random, Owned::kContiguous);
  const auto source = [&](const PackedRows& rows, int64_t ratio, int64_t last) {
    return npu_ops::CompressedCall::Source{{1, {}, {length, rows.table}, true, {}, ratio, last},
                                           {rows.values, rows.scales, rows.rope},
                                           {}};
  };
  npu_ops::compressed_attention(
      kernels, {source(window, 1, size), source(entries, 2, -1), query, sinks, 0.05f, out, {}},
      random.between(1, 3));

  std::vector<std::vector<double>> rows;
  for (int64_t i = std::max<int64_t>(tokens - size, 0); i < tokens; ++i)
    rows.push_back(window.row(i));
  for (int64_t i = 0; i < tokens / 2; ++i) rows.push_back(entries.row(i));
  for (int64_t head = 0; head < heads; ++head) {
    std::vector<double> own(width), sums(width);
    for (int64_t c = 0; c < width; ++c) own[c] = query.value(0, 0, head, c);
    double total = std::exp(sinks.value(head));
    for (const std::vector<double>& row : rows) {
      const double weight =
          std::exp(0.05 * std::inner_product(row.begin(), row.end(), own.begin(), 0.0));
      total += weight;
      for (int64_t c = 0; c < width; ++c) sums[c] += weight * row[c];
    }
    for (int64_t c = 0; c < width; ++c) {
      const double error = out.value(0, 0, head, c) - sums[c] / total;
      require(std::abs(error) < (query.dtype == DType::kFloat32 ? 1e-4 : 3e-2),
              "a wrong compressed attention");
    }
  }
}

void check_mxfp4_indexer(const Kernels& kernels, uint32_t seed) {
  Random random(seed);
  const int64_t groups = random.pick({1, 4, 4, 9}), heads = random.pick({1, 5});
  const int64_t keys = random.pick({1, 40, 200}), queries = random.between(1, 2);
  const Owned query(DType::kUInt8, {1, queries, heads, 16 * groups}, random);
  const Owned key(DType::kUInt8, {1, keys, 1, 16 * groups}, random);
  Owned query_scale(DType::kE8M0, {1, queries, heads, groups}, random);
  Owned key_scale(DType::kE8M0, {1, keys, 1, groups}, random);
  Owned weights(DType::kFloat32, {1, queries, heads}, random);
  for (Owned* each : {&query_scale, &key_scale, &weights}) each->fill_factors(random);
  const Length length(4 * keys, random);
  std::vector<float> scores(queries * keys);
  npu_ops::indexer_scores(kernels,
                          {{1, {}, {length, {}}, true, {}, 4},
                           query,
                           weights,
                           query_scale,
                           key,
                           key_scale,
                           false,
                           npu_ops::FormatId::kMxfp4},
                          keys, scores.data(), 2);

  for (int64_t i = 0; i < queries * keys; ++i) {
    const int64_t token = i / keys, position = i % keys;
    double score = 0;
    for (int64_t head = 0; head < heads; ++head) {
      double dot = 0;
      for (int64_t c = 0; c < 32 * groups; ++c)
        dot += mxfp4_value(query, query_scale, token, head, c) *
               mxfp4_value(key, key_scale, position, 0, c);
      score += weights.value(0, token, head) * std::max(dot, 0.0);
    }
    const bool hidden = token < queries - 1 && position == keys - 1;
    require(hidden ? scores[i] == -INFINITY : std::abs(scores[i] - score) < 1e-3,
            "a wrong MXFP4 score");
  }
}

}  // namespace selftest
