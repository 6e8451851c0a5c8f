// The instruction sets in this build, and which of them this CPU can run.
#pragma once

#include <vector>

#include "kernels/interface.h"

namespace npu_ops {

struct Isa {
  const char* name;
  bool supported;
  const Kernels* kernels;
};

// Fastest first; the last is the portable path.
const std::vector<Isa>& instruction_sets();

const Scorer& scorer_for(const Kernels& kernels, FormatId format, int64_t width);

}  // namespace npu_ops
