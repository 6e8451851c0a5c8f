#include "ops/indexer/indexer.h"

#include <limits>

#include "core/parallel.h"
#include "ops/indexer/row_scorer.h"
#include "ops/indexer/selector.h"

namespace npu_ops {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
// Rows are scored and then selected in waves of about this many scores for each thread, which stay
// in cache between the two steps.
constexpr int64_t kWaveScoresPerThread = 1 << 17;
// Below this many items read or written, waking threads costs more than it saves.
constexpr int64_t kLeastSharedItems = 1 << 14;

struct Wave {
  int64_t first, last, scores;
};

// Ends a wave between requests or after a whole group, so that it splits no shared key load.
Wave next_wave(const std::vector<Row>& rows, int64_t first, int threads) {
  Wave wave{first, first, 0};
  for (int64_t grouped = 0; wave.last < static_cast<int64_t>(rows.size()); ++grouped) {
    const Row& row = rows[wave.last];
    if (grouped > 0 && row.request != rows[wave.last - 1].request) grouped = 0;
    if (grouped % kGroupRows == 0 && wave.scores >= kWaveScoresPerThread * threads) break;
    wave.scores += row.count();
    ++wave.last;
  }
  return wave;
}

}  // namespace

void indexer_select(const Kernels& kernels, const IndexerCall& call, int64_t top_k, bool sorted,
                    int32_t* indices, float* scores, int threads) {
  const Batch batch(call.layout, call.query, call.key);
  const std::vector<Row>& rows = batch.rows();
  RowScorer scorer(kernels, call, batch, threads);
  std::vector<Selector> selectors(threads);
  Scratch<float> wave_scores;
  std::vector<float*> row_scores;

  for (Wave wave{}; wave.last < static_cast<int64_t>(rows.size());) {
    wave = next_wave(rows, wave.last, threads);
    float* next = wave_scores.reserve(wave.scores);
    row_scores.clear();
    for (int64_t row = wave.first; row < wave.last; ++row) {
      row_scores.push_back(next);
      next += rows[row].count();
    }
    scorer.score(wave.first, row_scores);

    const int64_t count = wave.last - wave.first;
    const bool share = wave.scores + count * top_k >= kLeastSharedItems;
    parallel_for(count, share ? threads : 1, [&](int64_t task, int worker) {
      const Row& row = rows[wave.first + task];
      int32_t* const chosen = indices + (wave.first + task) * top_k;
      const int64_t found =
          selectors[worker].select(kernels, row_scores[task], row.count(), top_k, sorted, chosen);
      if (scores) {
        float* const best = scores + (wave.first + task) * top_k;
        for (int64_t i = 0; i < found; ++i) best[i] = row_scores[task][chosen[i]];
        std::fill(best + found, best + top_k, kHidden);
      }
      for (int64_t i = 0; row.start > 0 && i < found; ++i) chosen[i] += row.start;
      std::fill(chosen + found, chosen + top_k, -1);
    });
  }
}

void indexer_scores(const Kernels& kernels, const IndexerCall& call, int64_t capacity,
                    float* scores, int threads) {
  const Batch batch(call.layout, call.query, call.key);
  const std::vector<Row>& rows = batch.rows();
  const int64_t count = rows.size();
  std::vector<float*> row_scores(count);
  const bool share = count * capacity >= kLeastSharedItems;
  parallel_for(count, share ? threads : 1, [&](int64_t index, int) {
    float* const out = scores + index * capacity;
    row_scores[index] = out + rows[index].start;
    std::fill(out, row_scores[index], kHidden);
    std::fill(out + rows[index].end, out + capacity, kHidden);
  });
  RowScorer(kernels, call, batch, threads).score(0, row_scores);
}

}  // namespace npu_ops
