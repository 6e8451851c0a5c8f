// Turns one call's npu tensors into CPU tensors on the same memory, and its results back.
#pragma once

#include <ATen/EmptyTensor.h>

#include "allocators.h"
#include "arguments.h"

namespace virtual_npu {

inline c10::Storage host_of(const c10::Storage& storage) {
  if (auto* block = block_of(storage)) return block->host;
  c10::DataPtr data(
      storage.mutable_data(), new c10::Storage(storage),
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::Device(c10::kCPU));
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), nullptr, false};
}

inline Tensor host_alias(const Tensor& tensor) {
  const auto& storage = tensor.storage();
  if (tensor.numel()) {  // as after untyped_storage().resize_(0)
    const auto needed = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    TORCH_CHECK(needed <= storage.nbytes(), "a tensor of shape ", tensor.sizes(), " needs ", needed,
                " bytes, but its storage has ", storage.nbytes());
  }
  return view_of(host_of(storage), tensor);
}

class Aliases {
 public:
  Aliases(const c10::FunctionSchema& schema, Values arguments) {
    // What is written goes first: kernels ask whether an input is the very tensor that they write.
    for (bool written : {true, false}) {
      for (size_t i = 0; i < arguments.size(); ++i) {
        if (may_write(schema, i) != written) continue;
        replace_tensors(arguments[i], [&](const Tensor& tensor) { return lower(tensor); });
        if (written) written_ = pairs_.size();
      }
    }
    for (auto& value : arguments) {
      if (!value.isDevice() || value.toDevice().type() != kNpu) continue;
      card_ = card_at(value.toDevice().index());
      value = c10::Device(c10::kCPU);
    }
    if (card_ < 0) card_ = current_card;
  }

  // A kernel may grow its output and then fail, and the npu storage must not keep the old address.
  ~Aliases() { follow_growth(); }

  c10::DeviceIndex card() const { return card_; }

  void raise(Values results) {
    const bool grew = follow_growth();
    for (const auto& [npu, cpu] : written()) {
      if (!npu.is_privateuseone()) continue;
      if (auto storage = storage_for(cpu); !storage.is_alias_of(npu.storage())) {
        npu.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      }
      if (!same_geometry(cpu, npu)) copy_geometry(cpu, npu);
    }
    for (auto& value : results) {
      replace_tensors(value, [&](const Tensor& result) { return raise(result); });
    }
    if (grew) {
      auto& used = account(card_);
      std::lock_guard lock(used.mutex);
      used.require_room(0, card_);
    }
  }

 private:
  struct Pair {
    Tensor npu, cpu;
  };

  std::span<Pair> written() { return std::span(pairs_.data(), written_); }

  Tensor lower(const Tensor& tensor) {
    for (const auto& pair : written()) {
      if (pair.npu.is_same(tensor)) return pair.cpu;
    }
    if (!tensor.is_privateuseone()) return pairs_.emplace_back(Pair{tensor, tensor}).cpu;
    if (card_ < 0) card_ = tensor.device().index();
    Tensor alias = host_alias(tensor);
    storages_.emplace_back(tensor.storage(), alias.storage());
    return pairs_.emplace_back(Pair{tensor, std::move(alias)}).cpu;
  }

  Tensor raise(const Tensor& result) {
    for (const auto& pair : written()) {
      if (pair.cpu.is_same(result)) return pair.npu;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.is_cpu() && result.layout() == c10::kStrided &&
                                    !result.is_quantized() && !result.is_nested(),
                                "the virtual NPU holds only dense tensors, not ",
                                result.toString());
    return view_of(storage_for(result), result);
  }

  c10::Storage storage_for(const Tensor& cpu) {
    for (const auto& [npu, host] : storages_) {
      if (host.is_alias_of(cpu.storage())) return npu;
    }
    return storages_.emplace_back(adopt(cpu.storage(), card_), cpu.storage()).first;
  }

  bool follow_growth() {
    bool grew = false;
    for (const auto& [npu, host] : storages_) {
      if (npu.data() == host.data() && npu.nbytes() == host.nbytes()) continue;
      const auto card = npu.device().index();
      npu.set_data_ptr_noswap(pointer_to(new Block{{card, host.nbytes(), true}, host}, card));
      npu.set_nbytes(host.nbytes());
      grew = true;
    }
    return grew;
  }

  c10::SmallVector<Pair, 4> pairs_;
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 4> storages_;  // npu, then CPU
  size_t written_ = 0;  // so many of the pairs come first
  c10::DeviceIndex card_ = -1;
};

}  // namespace virtual_npu
