// Finds the tensors among an op's boxed arguments and results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace virtual_npu {

using at::Tensor;
using c10::IValue;
using Stack = torch::jit::Stack;
using Values = std::span<IValue>;

inline Values last(Stack& stack, size_t count) { return Values(stack).last(count); }

inline bool may_list_tensors(const IValue& value) {
  if (!value.isList()) return false;
  auto items = value.toListRef();
  return !items.empty() && (items[0].isTensor() || items[0].isNone() || items[0].isList());
}

template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (may_list_tensors(value)) {
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

template <class Replace>
void replace_tensors(IValue& value, const Replace& replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (may_list_tensors(value)) {
    auto list = value.toList().copy();  // the caller's list is shared
    for (size_t i = 0; i < list.size(); ++i) {
      IValue item = list.get(i);
      replace_tensors(item, replace);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

inline bool is_collective(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("c10d::");
}

// The collectives' schemas do not say what they write.
inline bool may_write(const c10::FunctionSchema& schema, size_t argument) {
  const auto* alias = schema.arguments()[argument].alias_info();
  return alias ? alias->isWrite() : is_collective(schema);
}

inline void copy_geometry(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

inline bool same_geometry(const Tensor& a, const Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset();
}

// The same view, of another storage and so on its device.
inline Tensor view_of(c10::Storage storage, const Tensor& like) {
  const auto key =
      storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                       like.dtype());
  copy_geometry(like, view);
  if (like.is_conj()) view._set_conj(true);
  if (like.is_neg()) view._set_neg(true);
  return view;
}

}  // namespace virtual_npu
