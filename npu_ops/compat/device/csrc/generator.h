// Random numbers. As on a card, the state is a seed and an offset, and the numbers are not the
// CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "cards.h"

namespace virtual_npu {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex card)
      : GeneratorImpl({kNpu, card}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kNpu; }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kStep == 0, "offset: expected a multiple of 4, got ", offset);
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "new_state: expected the ", sizeof state_,
                " bytes of an npu generator's state, got ", state.numel());
    std::memcpy(&state_, state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

  // A seed for the CPU kernel of one op: SplitMix64 of the state.
  uint64_t draw() {
    std::lock_guard lock(mutex_);
    state_.offset += kStep;
    return mix(mix(state_.seed) + state_.offset);
  }

 private:
  static constexpr uint64_t kStep = 4;

  static uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

inline const at::Generator& default_generator(int64_t card) {
  static const auto& all = *[] {
    auto* made = new std::array<at::Generator, kMostCards>;
    for (int i = 0; i < kMostCards; ++i) (*made)[i] = at::make_generator<Generator>(i);
    return made;
  }();
  return all[card_at(card)];
}

inline uint64_t draw_seed(const at::Generator& generator) {
  return at::check_generator<Generator>(generator)->draw();
}

}  // namespace virtual_npu
