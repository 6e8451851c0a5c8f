#include "ops/compression/compress.h"

#include <memory>

#include "core/parallel.h"
#include "ops/compression/entry_writer.h"

namespace npu_ops {
namespace {

constexpr int64_t kValuesPerTask = 1 << 16;

// The positions [first, last) of a request's new tokens.
struct Task {
  NewTokens tokens;
  int64_t first, last;
};

void check_state(const CompressCall& call, const NewTokens& tokens) {
  const Tensor& table = call.state_table;
  for (const int64_t length : {tokens.start, tokens.end}) {
    const int64_t first = greater((length / call.ratio() + 1 - call.series()) * call.ratio(), 0);
    check_pages(table, tokens.request, call.state, first, length, 1);
  }
  check_pages(table, tokens.request, call.state, tokens.start, tokens.end, INT64_MIN);
}

// Cuts the requests' new tokens into tasks.
std::vector<Task> checked_tasks(const CompressCall& call) {
  const Tensor& cache = call.cache.values;
  const int64_t ratio = call.ratio();
  const int64_t most = lesser(call.state_table.shape[1] * call.state.shape[1],
                              (call.block_table.shape[1] * cache.shape[1] + 1) * ratio - 1);
  const int64_t step = ceil_div(kValuesPerTask, call.channels() * ratio) * ratio;
  std::vector<Task> tasks;
  for (int64_t request = 0, offset = 0; request < call.key_lens.shape[0]; ++request) {
    const int64_t end = checked_length({call.key_lens, {}}, request, most);
    const int64_t count = checked_length(call.queries, request, call.values.shape[1] - offset);
    if (count > end) throw OutOfRange("a length does not count the new tokens");
    const NewTokens tokens{request, end - count, end, call.queries.packed ? 0 : request, offset};
    if (count > 0) check_state(call, tokens);
    check_pages(call.block_table, request, cache, tokens.start / ratio, end / ratio);
    for (int64_t first = tokens.start; first < end; first += step)
      tasks.push_back({tokens, first, lesser(first + step, end)});
    if (call.queries.packed) offset += count;
  }
  return tasks;
}

void write_entries(const Kernels& kernels, const CompressCall& call, const std::vector<Task>& tasks,
                   int threads) {
  const int64_t ratio = call.ratio();
  const auto finishes_one = [&](const Task& task) {
    return task.first / ratio < task.last / ratio;
  };
  if (std::none_of(tasks.begin(), tasks.end(), finishes_one)) return;
  std::vector<std::unique_ptr<EntryWriter>> writers(threads);
  parallel_for(tasks.size(), threads, [&](int64_t index, int worker) {
    const Task& task = tasks[index];
    if (!writers[worker]) writers[worker] = std::make_unique<EntryWriter>(kernels, call);
    for (int64_t entry = task.first / ratio; entry < task.last / ratio; ++entry)
      writers[worker]->write(task.tokens, entry);
  });
}

void write_state(const Kernels& kernels, const CompressCall& call, const Task& task) {
  const Tensor &state = call.state, &bias = call.position_bias;
  const int64_t channels = call.channels(), page_size = state.shape[1];
  Scratch<float> room;
  for (int64_t position = task.first; position < task.last; ++position) {
    const int64_t page = call.state_table.integer(task.tokens.request, position / page_size);
    if (page <= 0 || page >= state.shape[0]) continue;
    char* const target = state.at(page, position % page_size);
    const bool in_place = state.stride[2] == sizeof(float);
    float* const biases = room.reserve(3 * channels);
    float* const row = in_place ? reinterpret_cast<float*>(target) : biases + channels;
    float* next = row;
    for (const Tensor* part : {&call.values, &call.logits}) {
      kernels.widen(task.tokens.row(*part, position), part->stride[2], part->dtype, channels, next);
      next += channels;
    }
    kernels.widen(bias.at(position % call.ratio()), bias.stride[1], bias.dtype, channels, biases);
    for (int64_t i = 0; i < channels; ++i) row[channels + i] += biases[i];
    for (int64_t i = 0; !in_place && i < 2 * channels; ++i)
      std::memcpy(target + i * state.stride[2], row + i, sizeof(float));
  }
}

}  // namespace

void compress(const Kernels& kernels, const CompressCall& call, int threads) {
  const std::vector<Task> tasks = checked_tasks(call);
  const int64_t values = call.values.shape[0] * call.values.shape[1] * call.channels();
  if (values < kValuesPerTask) threads = 1;
  write_entries(kernels, call, tasks, threads);
  // Last, so that a page may hold old tokens before the call and new ones after it.
  parallel_for(tasks.size(), threads,
               [&](int64_t index, int) { write_state(kernels, call, tasks[index]); });
}

}  // namespace npu_ops
