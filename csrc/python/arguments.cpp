#include "python/arguments.h"

#include <map>

namespace npu_ops {
namespace {

auto& binders() {
  static std::map<std::string_view, std::function<Runner(Arguments&)>> by_name;
  return by_name;
}

}  // namespace

void Arguments::add(std::string_view name, Value value) {
  const Tensor* tensor = std::get_if<Tensor>(&value);
  const size_t address = tensor && tensor->given() ? addresses_++ : 0;
  if (items_.empty()) items_.reserve(32);
  items_.push_back({std::string(name), std::move(value), address});
}

Arguments::Item& Arguments::find(std::string_view name) {
  for (Item& item : items_) {
    if (!item.was_read && item.name == name) {
      item.was_read = true;
      return item;
    }
  }
  throw std::invalid_argument("the kernel needs the argument " + std::string(name));
}

void Arguments::check_all_were_read() const {
  for (const Item& item : items_) {
    if (!item.was_read) throw std::invalid_argument("the kernel has no argument " + item.name);
  }
}

void Arguments::read(std::string_view name, Tensor& field) {
  const Item& item = find(name);
  field = std::get<Tensor>(item.value);
  if (field.given()) tensors_read_.push_back({&field, item.address});
}

void Arguments::read(std::string_view name, FormatId& field) {
  const std::string& wanted = text(name);
  int index = 0;
  while (index < kFormatCount && wanted != kKeyFormats[index].name) ++index;
  if (index == kFormatCount) throw std::invalid_argument("no key format is named " + wanted);
  field = static_cast<FormatId>(index);
}

void Arguments::read(BatchLayout& field, const std::string& prefix) {
  read(prefix + "requests", field.requests);
  read(prefix + "query_lens", field.queries.lens);
  read(prefix + "packed_queries", field.queries.packed);
  read(prefix + "key_lens", field.keys.lens);
  read(prefix + "block_table", field.keys.table);
  read(prefix + "packed_keys", field.keys.packed);
  read(prefix + "causal", field.causal);
  read(prefix + "key_ranges", field.key_ranges);
  read(prefix + "ratio", field.ratio);
  read(prefix + "window_size", field.window);
}

void Arguments::read(std::string_view name, StoredRows& field) {
  const std::string prefix(name);
  read(prefix + "_values", field.values);
  read(prefix + "_scales", field.scales);
  read(prefix + "_rope", field.rope);
}

std::vector<Arguments::TensorField> Arguments::tensor_fields(const void* call, size_t size) const {
  std::vector<TensorField> fields;
  for (const auto& [tensor, address] : tensors_read_) {
    const size_t offset = reinterpret_cast<uintptr_t>(tensor) - reinterpret_cast<uintptr_t>(call);
    if (offset >= size) throw std::logic_error("a binding read a tensor outside its struct");
    fields.push_back({offset, address});
  }
  return fields;
}

void Binding::add(const char* name, std::function<Runner(Arguments&)> binder) {
  binders().emplace(name, std::move(binder));
}

Runner Binding::bind(std::string_view name, Arguments& arguments) {
  const auto found = binders().find(name);
  if (found == binders().end())
    throw std::invalid_argument("no kernel is named " + std::string(name));
  Runner runner = found->second(arguments);
  arguments.check_all_were_read();
  return runner;
}

}  // namespace npu_ops
