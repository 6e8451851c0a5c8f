// How much of each card's memory is in use.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <mutex>

#include "cards.h"

namespace virtual_npu {

struct Account {
  std::mutex mutex;
  c10::CachingAllocator::Stat blocks, bytes, requested_bytes;
  int64_t failures = 0;
  int64_t capacity = 0, limit = 0;  // a process may limit itself to a part of the card

  // The caller holds the mutex.
  void require_room(int64_t more, c10::DeviceIndex card) {
    if (more <= limit - bytes.current) return;
    ++failures;
    using c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "NPU out of memory. Tried to allocate ",
                     format_size(more), " (NPU ", int{card}, "; ", format_size(capacity),
                     " total capacity; ", format_size(bytes.current), " already allocated; ",
                     format_size(limit), " allowed).");
  }
};

inline Account& account(c10::DeviceIndex card) {
  static auto& all = *new std::array<Account, kMostCards>;  // tensors outlive static objects
  return all[card];
}

// Counts a block against a card for as long as it lives.
class Charge {
 public:
  Charge(c10::DeviceIndex card, size_t bytes, bool may_exceed_limit)
      : card_(card), requested_(bytes) {
    if (!requested_) return;
    auto& used = account(card_);
    std::lock_guard lock(used.mutex);
    if (!may_exceed_limit) used.require_room(rounded(), card_);
    used.blocks.increase(1);
    used.bytes.increase(rounded());
    used.requested_bytes.increase(requested_);
  }

  ~Charge() {
    if (!requested_) return;
    auto& used = account(card_);
    std::lock_guard lock(used.mutex);
    used.blocks.decrease(1);
    used.bytes.decrease(rounded());
    used.requested_bytes.decrease(requested_);
  }

  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

 private:
  static constexpr size_t kUnit = 512;  // as in torch_npu's caching allocator
  int64_t rounded() const {
    return (std::min(requested_, size_t{1} << 62) + kUnit - 1) / kUnit * kUnit;
  }

  c10::DeviceIndex card_;
  size_t requested_;
};

}  // namespace virtual_npu
