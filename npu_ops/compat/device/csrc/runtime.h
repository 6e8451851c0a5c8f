// What torch asks of any accelerator: the current device, streams and events. Every op has finished
// when it returns, so a stream is only a name.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "allocators.h"
#include "checks.h"
#include "generator.h"

namespace virtual_npu {

inline thread_local std::array<c10::StreamId, kMostCards> current_streams{};
inline std::atomic<c10::StreamId> last_stream{0};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  using Index = c10::DeviceIndex;
  using Clock = std::chrono::steady_clock;

  static Stream stream_on(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kNpu, card_at(device.index())), id);
  }

  c10::DeviceType type() const override { return kNpu; }
  Index deviceCount() const noexcept override { return card_count; }
  Device getDevice() const override { return {kNpu, current_card}; }
  void setDevice(Device device) const override { current_card = card_at(device.index()); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < card_count) current_card = device.index();
  }

  Device exchangeDevice(Device device) const override {
    return {kNpu, std::exchange(current_card, card_at(device.index()))};
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_streams[card_at(device.index())]);
  }

  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, ++last_stream);
  }

  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    auto& current = current_streams[card_at(stream.device_index())];
    return stream_on(stream.device(), std::exchange(current, stream.id()));
  }

  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {
    note_synchronisation("Stream.synchronize");
  }
  void synchronizeEvent(void*) const override { note_synchronisation("Event.synchronize"); }

  void synchronizeDevice(const Index card) const override {
    card_at(card);
    note_synchronisation("synchronize");
  }

  void record(void** event, const Stream&, const Index, const c10::EventFlag) const override {
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }

  void destroyEvent(void* event, const Index) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }

  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  // The host's time: a card's is not modelled.
  double elapsedTime(void* start, void* end, const Index) const override {
    const auto time =
        *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(time).count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  using Index = c10::DeviceIndex;

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(Index) const override { return true; }
  Index deviceCount() const override { return card_count; }
  Index getCurrentDevice() const override { return current_card; }
  void setCurrentDevice(Index card) const override { current_card = card_at(card); }
  Index exchangeDevice(Index card) const override {
    return std::exchange(current_card, card_at(card));
  }
  Index maybeExchangeDevice(Index card) const override { return exchangeDevice(card); }
  c10::Device getDeviceFromPtr(void*) const override { return {kNpu, current_card}; }

  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }

  const at::Generator& getDefaultGenerator(Index card) const override {
    return default_generator(card);
  }

  at::Generator getNewGenerator(Index card) const override {
    return at::make_generator<Generator>(card_at(card));
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DeviceGuard on_its_card(storage.device());
    auto data = card_allocator.allocate(bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

}  // namespace virtual_npu
