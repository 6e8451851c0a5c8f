// flags: -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
#include "isa/x86_64/vnni.h"

#include "kernels/attention/attend_codes.h"
#include "kernels/indexer/scorer.h"

namespace npu_ops {

extern constexpr Upgrade kAvx512Vnni{
    make_scorer<KeyTile<VnniFormat>>(), {}, {}, nullptr, nullptr, &kCodeKernels<VnniDot>};

}  // namespace npu_ops
