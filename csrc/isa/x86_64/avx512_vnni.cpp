// flags: -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
#include "isa/x86_64/vnni.h"

#include "kernels/table.h"

namespace npu_ops {

extern constexpr Kernels kAvx512Vnni = make_kernels(make_scorer<KeyTile<VnniFormat>>());

}  // namespace npu_ops
