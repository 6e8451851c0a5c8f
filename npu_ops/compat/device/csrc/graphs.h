// Graph capture and replay.
//
// A card runs nothing while it captures. We must run each op to learn its results' shapes, so ops
// write to scratch copies meanwhile, and their results are poisoned when the capture ends.
#pragma once

#include <ATen/core/function.h>
#include <c10/core/InferenceMode.h>

#include <vector>

#include "kernels.h"

namespace virtual_npu {

struct Step {
  c10::OperatorHandle op;
  c10::DeviceIndex card;
  Stack arguments;
  std::vector<Tensor> results;  // undefined where a result is a view of an argument
};
using Steps = std::vector<Step>;

// Run an op to its end, on a stack that holds only its arguments.
inline void run_and_wait(const c10::OperatorHandle& op, Stack& stack, c10::DeviceIndex card) {
  run_kernel(op, stack, card);
  if (!is_collective(op.schema())) return;
  for (const auto& result : stack) {
    if (result.isObject()) result.toObjectRef().type()->getMethod("wait")({result});
  }
}

inline void replay(const Steps& steps) {
  c10::InferenceMode may_write_any_tensor;
  for (const auto& step : steps) {
    Stack stack = step.arguments;
    run_and_wait(step.op, stack, step.card);
    size_t next = 0;
    for (const auto& value : stack) {
      for_each_tensor(value, [&](const Tensor& result) {
        const Tensor& buffer = step.results.at(next++);
        if (!buffer.defined()) return;
        TORCH_CHECK(buffer.sizes() == result.sizes(), step.op.operator_name(), " gave shape ",
                    buffer.sizes(), " in the capture, and ", result.sizes(), " in the replay");
        buffer.copy_(result);
      });
    }
  }
}

class Capture {
 public:
  Steps steps;

  ~Capture() {
    for (const auto& result : results_) poison(result.storage(), result.dtype() == c10::kBool);
  }

  // Replace the op's arguments on the stack with its results.
  void record(const c10::OperatorHandle& op, Stack& stack, c10::DeviceIndex card) {
    const auto& schema = op.schema();
    const auto arguments = last(stack, schema.arguments().size());
    Step step{op, card, Stack(arguments.begin(), arguments.end()), {}};
    stack.resize(stack.size() - arguments.size());

    Written written;
    Stack results = rehearse(step, written);
    for (const auto& [real, copy] : written) {
      if (!same_geometry(real, copy))
        real.resize_(copy.sizes()).as_strided_(copy.sizes(), copy.strides());
    }
    for (auto& value : results) {
      replace_tensors(value, [&](const Tensor& result) { return keep(result, written, step); });
      stack.push_back(std::move(value));
    }
    steps.push_back(std::move(step));
  }

 private:
  using Written = std::vector<std::pair<Tensor, Tensor>>;  // the argument, and its scratch copy

  Stack rehearse(const Step& step, Written& written) {
    const auto& schema = step.op.schema();
    // Some of the vendor's operators write to arguments that their schemas do not mark.
    const auto might_write = [&](size_t i) {
      return may_write(schema, i) || !schema.name().starts_with("aten::");
    };
    Stack arguments = step.arguments;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!might_write(i)) continue;
      for_each_tensor(arguments[i], [&](const Tensor& tensor) { add_scratch(tensor.storage()); });
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      replace_tensors(arguments[i], [&](const Tensor& tensor) {
        const auto found = scratch_.find(tensor.storage().unsafeGetStorageImpl());
        if (found == scratch_.end()) return tensor;
        Tensor copy = view_of(found->second.copy, tensor);
        if (might_write(i)) written.emplace_back(tensor, copy);
        return copy;
      });
    }

    // The inputs may not be filled in yet, and a card would not look at them. So if the op fails,
    // try indices and lengths that are always valid.
    std::exception_ptr failure;
    for (int filler : {-1, 0, 1}) {
      Stack stack = arguments;
      for (size_t i = 0; i < stack.size() && filler >= 0; ++i) {
        replace_tensors(stack[i], [&](const Tensor& tensor) {
          if (tensor.dtype() != c10::kInt && tensor.dtype() != c10::kLong) return tensor;
          return may_write(schema, i) ? tensor : tensor.clone().fill_(filler);
        });
      }
      try {
        run_and_wait(step.op, stack, step.card);
        return stack;
      } catch (const std::exception&) {
        if (is_collective(schema)) throw;  // the other ranks would not try again
        if (!failure) failure = std::current_exception();
      }
    }
    std::rethrow_exception(failure);
  }

  void add_scratch(const c10::Storage& real) {
    auto& scratch = scratch_[real.unsafeGetStorageImpl()];
    if (scratch.copy) return;
    scratch = {real, host_storage(real.nbytes())};
    if (is_lazy(scratch.copy) || !real.nbytes()) return;  // a cache may be larger than the host
    std::memcpy(scratch.copy.mutable_data(), real.data(), real.nbytes());
  }

  Tensor keep(const Tensor& result, const Written& written, Step& step) {
    step.results.emplace_back();
    for (const auto& [real, copy] : written) {
      if (copy.is_same(result)) return real;
    }
    Tensor view;
    for (const auto& value : step.arguments) {
      for_each_tensor(value, [&](const Tensor& argument) {
        const auto& real = argument.storage();
        const auto found = scratch_.find(real.unsafeGetStorageImpl());
        const auto& seen = found == scratch_.end() ? real : found->second.copy;
        if (seen.is_alias_of(result.storage())) view = view_of(real, result);
      });
    }
    if (view.defined()) return view;
    return results_.emplace_back(step.results.back() = view_of(result.storage(), result));
  }

  struct Scratch {
    c10::Storage real, copy;
  };
  std::unordered_map<const c10::StorageImpl*, Scratch> scratch_;
  std::vector<Tensor> results_;
};

inline thread_local std::unique_ptr<Capture> capture;

}  // namespace virtual_npu
