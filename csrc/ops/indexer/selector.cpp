// A sample suggests a floor, one pass lists what reaches it, and bisection finds the exact cut.
// The sample only saves time: when too few scores reach its floor, the whole row is listed.
#include "ops/indexer/selector.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace npu_ops {
namespace {

// Beyond this, the sort saves memory rather than time.
constexpr int64_t kMostWholeItems = 1 << 15;

// A cut that at least k ranks reach and at most k exceed. At most 32 passes, whatever the data.
int32_t find_cut(const Kernels& kernels, const int32_t* ranks, int64_t count, int64_t k) {
  int64_t cut = kLowestRank;
  for (int64_t step = int64_t{1} << 31; step > 0 && count > k; step /= 2) {
    const int64_t reaching = kernels.count_above(ranks, count, cut + step - 1);
    if (reaching >= k) cut += step;
    if (reaching == k) break;
  }
  return cut;
}

// A rank that a little over k scores very probably reach.
int32_t guess_floor(const Kernels& kernels, const float* scores, int64_t count, int64_t k) {
  constexpr int64_t kMostSamples = 1024, kFewestSamples = 128;
  const int64_t samples = std::min(kMostSamples, count / 16);
  if (samples < kFewestSamples || count < 3 * k) return kLowestRank;

  // One score from each stretch, at a varying offset so that periodic scores do not fool it.
  float sample[kMostSamples];
  const uint64_t stretch = count / samples;
  uint32_t jitter = 0;
  for (int64_t i = 0; i < samples; ++i) {
    jitter = jitter * 1664525u + 1013904223u;
    sample[i] = scores[i * count / samples + (jitter * stretch >> 32)];
  }
  int32_t ranks[kMostSamples + kMaxLanes], positions[kMostSamples + kMaxLanes];
  kernels.shortlist(sample, samples, kLowestRank, samples, ranks, positions);

  const double expected = static_cast<double>(samples) * k / count;
  const auto with_margin = static_cast<int64_t>(expected + 3 * std::sqrt(expected)) + 3;
  return find_cut(kernels, ranks, samples, with_margin);
}

// Moves the k winners' ranks to the front of `ranks` and their positions to `chosen`.
void keep_winners(const Kernels& kernels, int32_t* ranks, const int32_t* positions, int64_t count,
                  int32_t cut, int64_t k, int32_t* chosen) {
  int64_t ties_wanted = k - kernels.count_above(ranks, count, cut);
  for (int64_t next = 0, kept = 0; kept < k; ++next) {
    const int32_t rank = ranks[next];
    const bool tie = rank == cut;
    ranks[kept] = rank;
    chosen[kept] = positions[next];
    kept += (rank > cut) | (tie & (ties_wanted > 0));
    ties_wanted -= tie;
  }
}

// The sort's item is a rank's distance from the best, above its position. Whole, it moves in one
// store.
struct WholeItems {
  uint64_t* items;

  uint64_t get(int64_t i) const { return items[i]; }
  void set(int64_t i, uint64_t item) const { items[i] = item; }
};

// The same in two halves, which lets the result's memory hold one of them.
struct SplitItems {
  uint32_t* distances;
  int32_t* positions;

  uint64_t get(int64_t i) const { return uint64_t{distances[i]} << 32 | positions[i]; }
  void set(int64_t i, uint64_t item) const {
    distances[i] = item >> 32;
    positions[i] = static_cast<int32_t>(item);
  }
};

// A stable radix sort, so equal ranks keep their order. The items overwrite `ranks`, which has room
// for them.
template <class Spare>
void sort_falling(int32_t* ranks, int32_t* chosen, int64_t count, Spare spare) {
  int32_t best = kLowestRank, worst = INT32_MAX;
  for (int64_t i = 0; i < count; ++i) {
    best = std::max(best, ranks[i]);
    worst = std::min(worst, ranks[i]);
  }
  const auto distance = [&](uint32_t rank) { return static_cast<uint32_t>(best) - rank; };
  const auto digit_of = [](uint64_t item, int digit) { return item >> (32 + 8 * digit) & 255; };
  const WholeItems own{reinterpret_cast<uint64_t*>(ranks)};
  uint32_t slots[4][256] = {};
  for (int64_t i = count - 1; i >= 0; --i) {
    const uint64_t item = uint64_t{distance(ranks[i])} << 32 | chosen[i];
    own.set(i, item);
    for (int digit = 0; digit < 4; ++digit) ++slots[digit][digit_of(item, digit)];
  }

  int digit = 0;
  const auto pass = [&](auto from, auto to) {
    uint32_t before = 0;
    for (uint32_t& slot : slots[digit]) before += std::exchange(slot, before);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t item = from.get(i);
      to.set(slots[digit][digit_of(item, digit)]++, item);
    }
  };
  for (; digit < 4 && distance(worst) >> 8 * digit != 0; ++digit)
    digit % 2 == 0 ? pass(own, spare) : pass(spare, own);
  const auto finish = [&](auto from) {
    for (int64_t i = 0; i < count; ++i) chosen[i] = static_cast<int32_t>(from.get(i));
  };
  digit % 2 == 0 ? finish(own) : finish(spare);
}

}  // namespace

int64_t Selector::select(const Kernels& kernels, const float* scores, int64_t count, int64_t k,
                         bool sorted, int32_t* chosen) {
  k = std::min(k, count);
  if (k == 0) return 0;
  int32_t* const ranks = listed_.reserve(2 * (count + kMaxLanes));
  int32_t* const positions = ranks + count + kMaxLanes;

  const int32_t floor = guess_floor(kernels, scores, count, k);
  int64_t listed = kernels.shortlist(scores, count, floor, k, ranks, positions);
  if (listed < k) listed = kernels.shortlist(scores, count, kLowestRank, k, ranks, positions);

  const int32_t cut = find_cut(kernels, ranks, listed, k);
  // A short row is listed again, since that vector pass beats a scalar one over the list.
  if (listed > k && count < 8 * listed)
    listed = kernels.shortlist(scores, count, cut, k, ranks, positions);
  if (listed == k) {
    std::copy_n(positions, k, chosen);
  } else {
    keep_winners(kernels, ranks, positions, listed, cut, k, chosen);
  }
  if (sorted && k <= kMostWholeItems) {
    sort_falling(ranks, chosen, k, WholeItems{whole_items_.reserve(k)});
  } else if (sorted) {
    sort_falling(ranks, chosen, k, SplitItems{distances_.reserve(k), chosen});
  }
  return k;
}

}  // namespace npu_ops
