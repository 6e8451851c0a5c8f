// Asks Python whether the card would take a call, and remembers the kinds of call that it does.
#pragma once

#include <atomic>
#include <string>
#include <unordered_set>

#include "arguments.h"

namespace virtual_npu {

inline std::atomic<int64_t> watchers{0};  // while there are any, Python sees every call
inline std::atomic<int64_t> rules_version{0};

inline void call_python(const char* name, Stack& stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").redispatchBoxed(
      c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

inline void note_synchronisation(const char* cause) {
  if (!watchers) return;
  Stack stack{cause};
  call_python("npu_ops_device::on_synchronisation", stack);
}

inline bool is_dtype(const c10::Argument& argument) {
  const c10::Type* type = argument.real_type().get();
  if (auto* optional = type->castRaw<c10::OptionalType>()) type = optional->getElementType().get();
  return type->kind() == c10::TypeKind::ScalarTypeType;
}

// Append all that a remembered verdict may depend on.
inline void describe(const IValue& value, const c10::Argument& argument, std::string& kind) {
  const auto add = [&](auto... parts) { (kind.push_back(static_cast<char>(parts)), ...); };
  if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    add('T', tensor.scalar_type(), std::min<int64_t>(tensor.dim(), 127), tensor.numel() == 0,
        tensor.device().type(), tensor.device().index(),
        tensor.unsafeGetTensorImpl()->is_wrapped_number());
  } else if (may_list_tensors(value)) {
    add('[');
    for (const auto& item : value.toListRef()) describe(item, argument, kind);
    add(']');
  } else if (value.isInt()) {
    add('I', is_dtype(argument) ? value.toInt() : 0);
  } else if (value.isBool()) {
    add('B', value.toBool());
  } else if (value.isString()) {
    kind.append("S").append(value.toStringView()).push_back('\0');
  } else if (value.isGenerator()) {
    add('G', value.toGenerator().device().type());
  } else {
    add(value.isDouble() ? 'F' : value.isComplexDouble() ? 'C' : value.isNone() ? 'N' : '?');
  }
}

inline void check(const c10::FunctionSchema& schema, Values arguments) {
  constexpr size_t kMostRemembered = 1 << 15;
  thread_local std::unordered_set<std::string> accepted;
  thread_local int64_t version = 0;
  thread_local std::string kind;

  if (const int64_t now = rules_version; version != now || accepted.size() >= kMostRemembered) {
    accepted.clear();
    version = now;
  }
  kind.assign(schema.name()).append(".").append(schema.overload_name()).append(" ");
  for (size_t i = 0; i < arguments.size(); ++i) describe(arguments[i], schema.arguments()[i], kind);
  const bool is_known = accepted.contains(kind);
  if (is_known && !watchers) return;

  std::string own_kind = kind;  // Python may run other ops
  c10::impl::GenericList values(c10::AnyType::get());
  for (const auto& value : arguments) values.push_back(value);
  Stack stack{schema.name(), schema.overload_name(), std::move(values), is_known};
  call_python("npu_ops_device::on_launch", stack);
  if (stack.back().toBool()) accepted.insert(std::move(own_kind));
}

}  // namespace virtual_npu
