#include "ops/attention/sparse_attention.h"

#include <atomic>
#include <memory>

#include "core/parallel.h"
#include "ops/attention/flash.h"
#include "ops/attention/selected_rows.h"

namespace npu_ops {
namespace {

// Fewer keys than this do not repay a thread's own copy of the queries.
constexpr int64_t kLeastSpan = 2 * kTileKeys;

// Whether `value` is `key`'s first channels.
bool starts_alike(const Tensor& key, const Tensor& value) {
  return key.data == value.data && key.dtype == value.dtype && value.shape[3] <= key.shape[3] &&
         std::equal(key.stride, key.stride + Tensor::kMaxRank, value.stride);
}

bool values_are_keys(const KeySource& source) {
  const Tensor &key_scale = source.key_scale, &value_scale = source.value_scale;
  return starts_alike(source.key, source.value) &&
         (!key_scale.given() || (starts_alike(key_scale, value_scale) &&
                                 source.key.shape[3] / key_scale.shape[3] ==
                                     source.value.shape[3] / value_scale.shape[3]));
}

// A source whose lengths, pages and positions are checked.
struct CheckedSource {
  CheckedSource(const KeySource& source, const Tensor& query)
      : indices(source.indices), batch(source.layout, query, source.key), most(indices.shape[3]) {
    for (size_t index = 0; index < batch.rows().size(); ++index) {
      const Row& row = batch.rows()[index];
      bool bad = false;
      if (!indices.given()) {
        most = greater(most, row.count());
      } else if (row.keys >= 0) {
        for_each_position(indices, indices, index, [&](int64_t position, char*) {
          bad |= position < -1 || position >= row.keys;
        });
      }
      if (bad) throw OutOfRange("a position is out of range");
    }
  }

  const Tensor& indices;
  const Batch batch;
  int64_t most;  // keys that one query takes
};

PerSource each(const SparseCall& call, Tensor KeySource::*part) {
  const KeySource& second = call.second.key.given() ? call.second : call.source;
  return {&(call.source.*part), &(second.*part)};
}

struct alignas(64) Worker {
  Worker(const Kernels& kernels, const SparseCall& call)
      : keys(kernels, each(call, &KeySource::key), each(call, &KeySource::key_scale)),
        rope(kernels, each(call, &KeySource::key_rope), {&no_scales, &no_scales}),
        values(kernels, each(call, &KeySource::value), each(call, &KeySource::value_scale)) {}

  const Tensor no_scales;
  SelectedRows keys, rope, values;
  std::vector<Selected> slots;
  QueryBlock block;
  Stage stage;
};

// A job is one query token's heads that share a KV head.
class SparseAttention {
 public:
  SparseAttention(const Kernels& kernels, const SparseCall& call)
      : kernels_(kernels),
        call_(call),
        heads_(call.source.key.shape[2]),
        group_(call.query.shape[2] / heads_),
        // A rope part starts on a whole block, in the sums as in the keys.
        sum_width_(call.rope_in_values
                       ? padded_width(call.query.shape[3]) + call.query_rope.shape[3]
                       : call.source.value.shape[3]) {
    sources_.reserve(2);
    sources_.emplace_back(call.source, call.query);
    if (call.second.key.given()) sources_.emplace_back(call.second, call.query);
    for (const CheckedSource& source : sources_) most_keys_ += source.most;
    if (call.sinks.given()) {
      sinks_.resize(call.sinks.shape[0]);
      kernels.widen(call.sinks.data, call.sinks.stride[0], call.sinks.dtype, sinks_.size(),
                    sinks_.data());
    }
  }

  void run(int threads) {
    const int64_t jobs = sources_[0].batch.rows().size() * heads_;
    if (jobs == 0) return;
    has_keys_ = std::vector<std::atomic<bool>>(jobs);
    spans_ = std::clamp<int64_t>(most_keys_ / kLeastSpan, 1, ceil_div(threads, jobs));
    if (spans_ > 1) partials_.reserve(jobs * group_, spans_, padded_width(sum_width_));
    std::vector<std::unique_ptr<Worker>> workers(threads);
    parallel_for(jobs * spans_, threads, [&](int64_t task, int index) {
      if (!workers[index]) workers[index] = std::make_unique<Worker>(kernels_, call_);
      run_span(task / spans_, task % spans_, *workers[index]);
    });
    parallel_for(spans_ > 1 ? ceil_div(jobs * group_, kMaxLanes) : 0, threads,
                 [&](int64_t task, int) {
                   for (int64_t i = task * kMaxLanes;
                        i < lesser((task + 1) * kMaxLanes, jobs * group_); ++i) {
                     finish(partials_.merged(i), i / group_, i % group_);
                   }
                 });
  }

 private:
  bool bfloat16_suffices() const {
    const auto fits = [](const Tensor& x) {
      return x.dtype == DType::kBFloat16 || item_bytes(x.dtype) == 1;
    };
    return fits(call_.query) && fits(call_.query_rope) && fits(call_.source.key) &&
           fits(call_.source.key_rope) && fits(call_.source.value);
  }

  char* row_of(const Tensor& tensor, int64_t job, int64_t head) const {
    const int64_t row = job / heads_;
    return tensor.at(row / tensor.shape[1], row % tensor.shape[1], head);
  }

  // The spans share out the places of all sources, laid end to end.
  void select(int64_t job, int64_t span, std::vector<Selected>& slots) const {
    int64_t first = most_keys_ * span / spans_, last = most_keys_ * (span + 1) / spans_;
    slots.clear();
    for (size_t number = 0; number < sources_.size(); ++number) {
      const auto& [indices, batch, most] = sources_[number];
      const Row& row = batch.rows()[job / heads_];
      const char* const positions = indices.given() ? row_of(indices, job, job % heads_) : nullptr;
      for (int64_t i = greater(first, 0); i < lesser(last, positions ? most : row.count()); ++i) {
        const int64_t position =
            positions ? indices.integer_at(positions + i * indices.stride[3]) : row.start + i;
        if (position >= 0 && position < row.end)
          slots.push_back({batch.locate(row.request, position), static_cast<int>(number)});
      }
      first -= most;
      last -= most;
    }
  }

  void run_span(int64_t job, int64_t span, Worker& worker) {
    select(job, span, worker.slots);
    const int64_t count = worker.slots.size(), head = job % heads_;
    if (count > 0) {
      worker.slots.resize(count + 2 * kTileKeys, worker.slots.back());
      has_keys_[job] = true;
    }

    AttentionForm form{
        worker.keys.format(), call_.query_rope.shape[3], {worker.values.format().id, sum_width_},
        call_.scale,          bfloat16_suffices(),       bfloat16_suffices()};
    if (call_.fast_rounding) {
      form.key_group_width = worker.keys.int8_group_width();
      form.value_group_width = worker.values.int8_group_width();
    }
    worker.block.reset(kernels_, form, group_, worker.stage, [&](int64_t i, float* out) {
      for (const Tensor* part : {&call_.query, &call_.query_rope}) {
        if (!part->shape[3]) continue;
        kernels_.widen(row_of(*part, job, head * group_ + i), part->stride[3], part->dtype,
                       part->shape[3], out);
        out += padded_width(part->shape[3]);
      }
      return count;
    });

    for (int64_t first = 0; first < count; first += kTileKeys) {
      const Selected* const slots = &worker.slots[first];
      Tile tile{first, lesser(kTileKeys, count - first), worker.keys.tile(slots, head), {},
                {},    values_are_keys(call_.source)};
      if (form.rope_width) tile.rope = worker.rope.tile(slots, head);
      tile.values = tile.values_are_keys ? tile.keys : worker.values.tile(slots, head);
      worker.block.add_tile(tile, worker.stage);
    }
    worker.block.read(worker.stage, [&](int64_t i, Partial& partial) {
      spans_ == 1 ? finish(partial, job, i) : partials_.keep(job * group_ + i, span, partial);
    });
  }

  void finish(Partial& partial, int64_t job, int64_t member) const {
    const int64_t head = job % heads_ * group_ + member;
    if (call_.lse.given())
      *reinterpret_cast<float*>(row_of(call_.lse, job, head)) = partial.log_sum_exp();
    if (call_.max_logits.given())
      *reinterpret_cast<float*>(row_of(call_.max_logits, job, head)) = partial.max_logit();
    if (!sinks_.empty()) partial.add_sink(sinks_[head]);
    if (const int64_t split = call_.query.shape[3]; call_.rope_in_values) {
      std::memmove(partial.sums + split, partial.sums + padded_width(split),
                   call_.query_rope.shape[3] * sizeof(float));
    }
    partial.finish(kernels_, has_keys_[job], {FormatId::kFloat32, call_.out.shape[3]},
                   call_.out.dtype, row_of(call_.out, job, head));
  }

  const Kernels& kernels_;
  const SparseCall& call_;
  const int64_t heads_, group_, sum_width_;
  std::vector<CheckedSource> sources_;
  int64_t most_keys_ = 0;  // that one query takes
  std::vector<float> sinks_;
  std::vector<std::atomic<bool>> has_keys_;  // for each job
  int64_t spans_ = 1;
  SpanResults partials_;  // for [job][member of its group]
};

}  // namespace

void sparse_attention(const Kernels& kernels, const SparseCall& call, int threads) {
  SparseAttention(kernels, call).run(threads);
}

}  // namespace npu_ops
