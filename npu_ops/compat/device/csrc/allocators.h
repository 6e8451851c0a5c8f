// The card's memory and pinned memory. Each npu storage wraps a CPU storage that owns its bytes.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "accounts.h"
#include "pages.h"

namespace virtual_npu {

// The vendor's private layouts, such as NZ, are only tags here. They are kept by CPU storage, which
// is all that an operator's kernel sees.
struct Formats {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, int64_t> tags;
};
inline Formats& formats = *new Formats;

struct Block {
  Charge charge;
  c10::Storage host = {};
  bool is_tagged = false;

  ~Block() {
    if (!is_tagged) return;
    std::lock_guard lock(formats.mutex);
    formats.tags.erase(host.unsafeGetStorageImpl());
  }
};

inline void delete_block(void* block) { delete static_cast<Block*>(block); }

// Null for memory that something else owns, such as a slice of a storage.
inline Block* block_of(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<Block>(&delete_block);
}

inline c10::DataPtr pointer_to(Block* block, c10::DeviceIndex card) {
  return {block->host.mutable_data(), block, &delete_block, c10::Device(kNpu, card)};
}

struct CardAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    std::unique_ptr<Block> block(new Block{{current_card, bytes, false}});
    block->host = host_storage(bytes);
    poison(block->host);
    return pointer_to(block.release(), current_card);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}  // nothing is cached
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex card) override {
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    auto& used = account(card_at(card));
    std::lock_guard lock(used.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[all] = stats.active[all] = stats.segment[all] = used.blocks;
    stats.allocated_bytes[all] = stats.active_bytes[all] = stats.reserved_bytes[all] = used.bytes;
    stats.requested_bytes[all] = used.requested_bytes;
    stats.num_ooms = used.failures;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex card) override {
    auto& used = account(card_at(card));
    std::lock_guard lock(used.mutex);
    for (auto* stat : {&used.blocks, &used.bytes, &used.requested_bytes}) stat->reset_accumulated();
    used.failures = 0;
  }

  void resetPeakStats(c10::DeviceIndex card) override {
    auto& used = account(card_at(card));
    std::lock_guard lock(used.mutex);
    for (auto* stat : {&used.blocks, &used.bytes, &used.requested_bytes}) stat->reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) override {
    auto& used = account(card_at(card));
    std::lock_guard lock(used.mutex);
    return {std::max<int64_t>(used.capacity - used.bytes.current, 0), used.capacity};
  }
};
inline CardAllocator& card_allocator = *new CardAllocator;

// Put a CPU kernel's result on a card, with no copy.
inline c10::Storage adopt(const c10::Storage& host, c10::DeviceIndex card) {
  auto data = pointer_to(new Block{{card, host.nbytes(), false}, host}, card);
  return {c10::Storage::use_byte_size_t(), host.nbytes(), std::move(data), &card_allocator, true};
}

// Ordinary memory, remembered so that is_pinned() can tell.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    void* data = memory.get();
    std::lock_guard lock(mutex);
    blocks.emplace(static_cast<char*>(data), std::pair(std::move(memory), bytes));
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(static_cast<char*>(data));
  }

  static bool holds(const void* data) {
    auto* address = static_cast<const char*>(data);
    std::lock_guard lock(mutex);
    auto found = blocks.lower_bound(address);
    return found != blocks.end() && address < found->first + found->second.second;
  }

  using Blocks = std::map<const char*, std::pair<c10::DataPtr, size_t>, std::greater<>>;
  static inline std::mutex& mutex = *new std::mutex;
  static inline Blocks& blocks = *new Blocks;
};

}  // namespace virtual_npu
