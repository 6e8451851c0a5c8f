// Runs an op's CPU kernel, on arguments that are already CPU tensors.
#pragma once

#include <c10/util/ScopeExit.h>

#include <unordered_map>

#include "arguments.h"
#include "generator.h"
#include "pages.h"

namespace virtual_npu {

inline thread_local int kernels_running = 0;

// torch's own kernels for collectives on npu tensors. They pass any tensor to the group's gloo.
inline auto& collectives = *new std::unordered_map<c10::OperatorHandle, c10::SafeKernelFunction>;

inline bool zeroed_lazily(const c10::FunctionSchema& schema, Values arguments) {
  if (schema.name() != "aten::zero_") return false;
  const auto& tensor = arguments[0].toTensor();
  const auto& storage = tensor.storage();
  if (!is_lazy(storage) || !tensor.is_contiguous() || tensor.nbytes() != storage.nbytes()) {
    return false;
  }
  zero_lazily(storage);
  return true;
}

// CANN's kernels take some dtypes that the CPU's lack. Return a wider one to compute in.
inline std::optional<c10::ScalarType> wider_dtype(const c10::FunctionSchema& schema,
                                                  Values arguments) {
  if (!schema.overload_name().empty()) return {};
  const auto& name = schema.name();
  const auto dtype = [&](size_t i) { return arguments[i].toTensor().scalar_type(); };
  const auto is_float = [&](size_t i) {
    return dtype(i) == c10::kFloat || dtype(i) == c10::kHalf || dtype(i) == c10::kBFloat16;
  };
  if (name == "aten::histc" && c10::isIntegralType(dtype(0), false)) return c10::kDouble;
  if (name == "aten::gather" && c10::isFloat8Type(dtype(0))) return c10::kFloat;
  // aclnnMatmul promotes its operands, and op-plugin gives the result the first one's dtype.
  const bool is_product = name == "aten::mm" || name == "aten::bmm";
  if (is_product && dtype(0) != dtype(1) && is_float(0) && is_float(1)) return c10::kFloat;
  return {};
}

inline void call_kernel(const c10::OperatorHandle& op, Stack& stack) {
  if (is_collective(op.schema())) {
    const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
    return collectives.at(op).callBoxed(op, keys, &stack);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              op.operator_name(), " has no kernel for the virtual NPU or the CPU");
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("DefaultCPUAllocator") == std::string::npos,
                     "NPU out of memory, or its host is: ", error.msg());
    throw;
  }
}

inline void run_kernel(const c10::OperatorHandle& op, Stack& stack, c10::DeviceIndex card) {
  const auto& schema = op.schema();
  const auto arguments = last(stack, schema.arguments().size());
  if (zeroed_lazily(schema, arguments)) return;

  for (size_t i = 0; i < arguments.size(); ++i) {
    if (schema.arguments()[i].name() != "generator") continue;
    auto& value = arguments[i];
    if (!value.isNone() && !value.isGenerator()) continue;
    value = at::detail::createCPUGenerator(
        draw_seed(value.isNone() ? default_generator(card) : value.toGenerator()));
  }
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  ++kernels_running;
  const auto finish = c10::make_scope_exit([] { --kernels_running; });
  if (const auto wider = wider_dtype(schema, arguments)) {
    const Tensor self = arguments[0].toTensor();
    arguments[0] = self.to(*wider);
    if (arguments[1].isTensor() && arguments[1].toTensor().is_floating_point()) {
      arguments[1] = arguments[1].toTensor().to(*wider);
    }
    call_kernel(op, stack);
    stack.back() = stack.back().toTensor().to(self.scalar_type());
    return;
  }
  if (schema.name() != "aten::native_dropout") return call_kernel(op, stack);

  // It takes no generator, so it borrows the CPU's.
  auto borrowed = at::detail::getDefaultCPUGenerator();
  const auto give_back =
      c10::make_scope_exit([&, state = borrowed.get_state()] { borrowed.set_state(state); });
  borrowed.set_current_seed(draw_seed(default_generator(card)));
  call_kernel(op, stack);
}

}  // namespace virtual_npu
