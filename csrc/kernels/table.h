// Builds an ISA's table of kernels. Include the ISA's primitives first; docs/extending.md lists
// them.
#pragma once

#include "kernels/limit.h"
#include "kernels/score.h"
#include "kernels/select.h"
#include "kernels/widen.h"

namespace npu_ops {
namespace {

template <class Format>
constexpr Scorer make_scorer() {
  return {packed_query_bytes<Format>, KeyTile<Format>::bytes, pack_query<Format>, score<Format>,
          run_at_limit<typename Format::Dot>};
}

template <class Int8, class Float8 = Float8Format, class BFloat16 = BFloat16Format>
constexpr Kernels make_kernels() {
  return {make_scorer<Int8>(),
          make_scorer<Float8>(),
          make_scorer<BFloat16>(),
          make_scorer<Float16Format>(),
          make_scorer<Float32Format>(),
          widen,
          shortlist,
          count_above};
}

}  // namespace
}  // namespace npu_ops
