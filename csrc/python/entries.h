// Each op's entry point: it takes its tensors and options in the order that its adapter in
// npu_ops/backends/cpu lists them.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/interface.h"

namespace npu_ops {

// Python's floats, and its other numbers, each in the order given.
struct Options {
  std::vector<int64_t> integers;
  std::vector<double> reals;
};

using Entry = void (*)(const Kernels& kernels, const std::vector<Tensor>& tensors,
                       const Options& options, int threads);

Entry find_entry(std::string_view name);

}  // namespace npu_ops
