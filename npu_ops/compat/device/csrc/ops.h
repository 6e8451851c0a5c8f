// The kernels that the dispatcher calls for npu tensors.
#pragma once

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_to_copy_native.h>
#include <c10/core/DeviceGuard.h>

#include "aliases.h"
#include "checks.h"
#include "graphs.h"

namespace virtual_npu {

template <class T>
using Optional = std::optional<T>;

// A card takes a number that is on the host by value, so a graph keeps that value.
inline void freeze_host_numbers(const c10::FunctionSchema& schema, Values arguments) {
  if (schema.name() == "aten::copy_") return;
  for (auto& value : arguments) {
    replace_tensors(value, [](const Tensor& tensor) {
      const bool is_private = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return tensor.is_cpu() && !is_private ? tensor.detach().clone() : tensor;
    });
  }
}

// Every op that would start a kernel on a card.
inline void launch(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto arguments = last(*stack, schema.arguments().size());
  check(schema, arguments);
  if (capture) freeze_host_numbers(schema, arguments);
  Aliases aliases(schema, arguments);
  if (capture) {
    capture->record(op, *stack, aliases.card());
  } else {
    run_kernel(op, *stack, aliases.card());
  }
  aliases.raise(last(*stack, schema.returns().size()));
}

// The CPU's kernels for views touch no data, so they serve npu tensors as they are.
inline void change_metadata(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard on_its_card(last(*stack, op.schema().arguments().size())[0].toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

template <class Make>
Tensor allocate(Optional<c10::ScalarType> dtype, Optional<c10::Device> device,
                Optional<bool> pin_memory, const Make& make) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on_its_card(c10::Device(kNpu, card_at(device ? device->index() : -1)));
  Tensor tensor = make(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype_or_default(dtype));
  if (tensor.dtype() == c10::kBool) poison(block_of(tensor.storage())->host, true);
  return tensor;
}

inline Tensor empty(c10::IntArrayRef size, Optional<c10::ScalarType> dtype, Optional<c10::Layout>,
                    Optional<c10::Device> device, Optional<bool> pin_memory,
                    Optional<c10::MemoryFormat> format) {
  return allocate(dtype, device, pin_memory, [&](auto keys, auto type) {
    return at::detail::empty_generic(size, &card_allocator, keys, type, format);
  });
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                            Optional<c10::ScalarType> dtype, Optional<c10::Layout>,
                            Optional<c10::Device> device, Optional<bool> pin_memory) {
  return allocate(dtype, device, pin_memory, [&](auto keys, auto type) {
    return at::detail::empty_strided_generic(size, stride, &card_allocator, keys, type);
  });
}

// torch's own has no memory, which a kernel could not be given.
inline Tensor efficient_zeros(c10::IntArrayRef size, Optional<c10::ScalarType> dtype,
                              Optional<c10::Layout> layout, Optional<c10::Device> device,
                              Optional<bool> pin_memory) {
  Tensor zeros = empty(size, dtype, layout, device, pin_memory, std::nullopt);
  return zeros.zero_();
}

// torch builds a factory on empty, which refuses pin_memory. Those that op-plugin has ignore it.
inline void make_unpinned(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  last(*stack, schema.arguments().size())[*schema.argumentIndexWithName("pin_memory")] = false;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // serves any device
}

inline Tensor& set_empty(Tensor& self) {
  return self.set_(self.new_empty({0}).storage(), 0, {0}, {});
}

// torch_npu answers .double() in float32: torch_npu/csrc/aten/common/ToKernelNpu.cpp.
inline Tensor to_copy(const Tensor& self, Optional<c10::ScalarType> dtype,
                      Optional<c10::Layout> layout, Optional<c10::Device> device,
                      Optional<bool> pin_memory, bool non_blocking,
                      Optional<c10::MemoryFormat> format) {
  if (dtype == c10::kDouble && self.dtype() != c10::kDouble && !layout && !device) {
    TORCH_WARN_ONCE("A cast to float64 on an NPU gives float32.");
    dtype = c10::kFloat;
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

// Lets `parameter.data = ...` move between the CPU and a card, which keeps tied weights tied.
inline bool can_share_data(const Tensor& a, const Tensor& b) {
  const auto is_dense = [](const Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && tensor.layout() == c10::kStrided &&
           !tensor.is_quantized() && !tensor.is_nested();
  };
  return is_dense(a) && is_dense(b) &&
         a.key_set().has(c10::DispatchKey::Python) == b.key_set().has(c10::DispatchKey::Python);
}

// Without this, attention would take its slow form, in many launches and with other rounding.
inline int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const Optional<Tensor>& mask, double dropout, bool is_causal,
                                Optional<double> scale, bool enable_gqa) {
  return at::_ops::_fused_sdp_choice::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), query,
                                                 key, value, mask, dropout, is_causal, scale,
                                                 enable_gqa);
}

}  // namespace virtual_npu
