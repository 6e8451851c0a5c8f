// How many cards there are, and which one each thread is using.
#pragma once

#include <c10/core/Device.h>

#include <atomic>

namespace virtual_npu {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMostCards = 16;

inline std::atomic<c10::DeviceIndex> card_count{1};
inline thread_local c10::DeviceIndex current_card = 0;

// An index of -1 means the current card.
inline c10::DeviceIndex card_at(int64_t index) {
  const int count = card_count;
  TORCH_CHECK(index >= -1 && index < count, "device: expected an index below ", count,
              ", the number of virtual cards, got npu:", index,
              "; ask for more with `run --devices N` or `install(devices=N)`");
  return index < 0 ? current_card : static_cast<c10::DeviceIndex>(index);
}

}  // namespace virtual_npu
