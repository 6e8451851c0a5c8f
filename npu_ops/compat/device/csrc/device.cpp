// Registers the virtual NPU with torch. It is one translation unit because reading torch's headers
// is most of the build's time.
#include "controls.h"
#include "ops.h"
#include "runtime.h"

namespace virtual_npu {
namespace {

using c10::DispatchKey;

template <void (*kernel)(const c10::OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

template <class Visit>
void for_each_op(std::string_view prefix, const Visit& visit) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with(prefix)) continue;
    if (auto op = dispatcher.findSchema(name)) visit(*op, c10::toString(name));
  }
}

const std::unordered_set<std::string> kMetadataOps = {
    "aten::_fused_sdp_choice",
    "aten::_reshape_alias",
    "aten::as_strided",
    "aten::is_set_to",
    "aten::resize_",
    "aten::set_.source_Storage",
    "aten::set_.source_Storage_storage_offset",
    "aten::set_.source_Tensor",
    "aten::unfold",
    "aten::view",
    "aten::view_as_complex",
    "aten::view_as_real",
};

// These look at the device themselves, and have no path for one that they do not know.
const std::unordered_set<std::string> kWholeOps = {
    "aten::_convolution",
    "aten::convolution",
    "aten::convolution_backward",
    "aten::copy_",
};

const std::unordered_set<std::string> kVendorFactories = {
    "aten::arange",    "aten::eye",      "aten::linspace", "aten::ones",
    "aten::ones_like", "aten::randperm", "aten::zeros",
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(npu_ops_device, library) {
  c10::SetAllocator(kNpu, &card_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  define_controls(library);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<&launch>()); }

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_efficientzerotensor", &efficient_zeros);
  library.impl("set_", &set_empty);
  library.impl("_to_copy", &to_copy);
  library.impl("_has_compatible_shallow_copy_type", &can_share_data);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});

  for_each_op("aten::", [&](const c10::OperatorHandle& op, const std::string& name) {
    const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
    // A kernel for all devices comes before the fallback, and would split one launch into several.
    const bool is_split = has(DispatchKey::CPU) && !has(DispatchKey::PrivateUse1) &&
                          (has(DispatchKey::CompositeExplicitAutograd) ||
                           has(DispatchKey::CompositeExplicitAutogradNonFunctional));
    if (kMetadataOps.contains(name)) {
      library.impl(name.c_str(), boxed<&change_metadata>());
    } else if (kVendorFactories.contains(op.schema().name()) &&
               op.schema().argumentIndexWithName("pin_memory")) {
      library.impl(name.c_str(), boxed<&make_unpinned>());
    } else if (is_split || kWholeOps.contains(name)) {
      library.impl(name.c_str(), boxed<&launch>());
    }
  });
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  IgnoreWarnings ignore;  // torch warns when a kernel is replaced
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  for_each_op("c10d::", [&](const c10::OperatorHandle& op, const std::string& name) {
    if (!op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) return;
    collectives.emplace(op, op.getComputedKernelForDispatchKey(DispatchKey::PrivateUse1));
    library.impl(name.c_str(), boxed<&launch>());
  });
}

}  // namespace virtual_npu
