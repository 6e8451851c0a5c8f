// What the package's Python calls, as torch.ops.npu_ops_device.
#pragma once

#include <torch/custom_class.h>
#include <torch/library.h>

#include "aliases.h"
#include "checks.h"
#include "graphs.h"

namespace virtual_npu {

inline void configure(int64_t cards, int64_t capacity) {
  TORCH_CHECK(cards >= card_count && cards <= kMostCards, "devices: cannot change to ", cards);
  card_count = cards;
  for (int card = 0; card < kMostCards; ++card) {
    auto& used = account(card);
    std::lock_guard lock(used.mutex);
    if (used.capacity != capacity) used.capacity = used.limit = capacity;
  }
  ++rules_version;
}

inline int64_t exchange_memory_limit(int64_t card, std::optional<int64_t> limit) {
  auto& used = account(card_at(card));
  std::lock_guard lock(used.mutex);
  return std::exchange(used.limit, limit.value_or(used.limit));
}

inline void set_format(const Tensor& tensor, int64_t format) {
  auto* block = block_of(tensor.storage());
  TORCH_CHECK(block, "only memory that a card allocated can have a format");
  std::lock_guard lock(formats.mutex);
  block->is_tagged = true;
  formats.tags[block->host.unsafeGetStorageImpl()] = format;
}

inline std::optional<int64_t> get_format(const Tensor& tensor) {
  const auto host = tensor.is_cpu() ? tensor.storage() : host_of(tensor.storage());
  std::lock_guard lock(formats.mutex);
  const auto found = formats.tags.find(host.unsafeGetStorageImpl());
  return found == formats.tags.end() ? std::nullopt : std::optional(found->second);
}

struct Recording : torch::CustomClassHolder {
  Steps steps;
};

// The steps since the capture began, or since the last call.
inline c10::intrusive_ptr<Recording> take_recording() {
  TORCH_CHECK(capture, "this thread is not capturing a graph");
  auto recording = c10::make_intrusive<Recording>();
  recording->steps.swap(capture->steps);
  return recording;
}

inline void define_controls(torch::Library& library) {
  library.def("configure", &configure);
  library.def("exchange_memory_limit", &exchange_memory_limit);
  library.def("add_watchers", [](int64_t count) { watchers += count; });
  library.def("inside_kernel", [] { return kernels_running > 0; });
  library.def("default_generator", [](int64_t card) { return default_generator(card); });
  library.def("number_of", [](c10::ScalarType dtype) { return static_cast<int64_t>(dtype); });
  library.def("host_alias", &host_alias);
  library.def("set_format", &set_format);
  library.def("get_format", &get_format);

  library.class_<Recording>("Recording")
      .def("replay", [](const c10::intrusive_ptr<Recording>& self) { replay(self->steps); });
  library.def("begin_capture", [] { capture = std::make_unique<Capture>(); });
  library.def("take_recording", &take_recording);
  library.def("end_capture", [] { capture.reset(); });
}

}  // namespace virtual_npu
