// How a block's peak becomes its scale. npu_ops/backends/reference/quantise.py states both rules.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "isa/kernels.h"

namespace npu_ops {

struct Scaling {
  float scale;
  Ratio ratio;
};

struct AscendRule {
  float largest_code, ceiling;

  Scaling operator()(Peak peak) const {
    const float fitting = peak.size / largest_code, scale = std::min(fitting, ceiling);
    // A subnormal scale is too coarse to promise that the peak fits.
    const bool fits = scale == fitting && scale >= std::numeric_limits<float>::min();
    return {scale, {1, scale > 0 ? scale : 1, !(fits && peak.all_finite)}};
  }
};

struct FastDeployRule {
  bool fine_grained, power_of_two;

  Scaling operator()(Peak peak) const {
    if (!peak.all_finite) return {NAN, {NAN, 1, true}};
    // Huge blocks are shrunk first, so that no product overflows.
    const bool huge = peak.size > 0x1p100f;
    const float shrink = huge ? 0x1p-32f : 1, grow = huge ? 0x1p32f : 1;
    const float range = std::max(peak.size * shrink, 1e-10f) * (fine_grained ? 7 : 1);
    if (!power_of_two) return {range / 448 * grow, {448 * shrink, range, false}};
    const float scale = next_power_of_two(std::max(range / 448, 1e-10f));
    return {scale * grow, {shrink, scale, false}};
  }

 private:
  static float next_power_of_two(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    bits = (bits + 0x7fffff) & 0x7f800000;
    std::memcpy(&value, &bits, sizeof bits);
    return value;
  }
};

using ScaleRule = std::variant<AscendRule, FastDeployRule>;

}  // namespace npu_ops
