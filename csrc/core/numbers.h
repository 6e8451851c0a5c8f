// These have internal linkage, so the instruction sets' files may use them too.
#pragma once

#include <cstdint>

namespace npu_ops {

static constexpr float kLog2OfE = 1.4426950408889634;

static constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace npu_ops
