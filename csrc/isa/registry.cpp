#include "isa/registry.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace npu_ops {

extern const Kernels kScalar, kAvx2, kAvx512Vnni, kAvx512Bf16, kNeonDotprod;

namespace {

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool vnni = avx2 && __builtin_cpu_supports("avx512f") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  found.push_back({"avx512_bf16", vnni && __builtin_cpu_supports("avx512bf16"), &kAvx512Bf16});
  found.push_back({"avx512_vnni", vnni, &kAvx512Vnni});
  found.push_back({"avx2", avx2, &kAvx2});
#elif defined(__aarch64__)
  found.push_back({"neon_dotprod", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, &kNeonDotprod});
#endif
  found.push_back({"scalar", true, &kScalar});
  return found;
}

}  // namespace

const std::vector<Isa>& instruction_sets() {
  static const std::vector<Isa> sets = detect();
  return sets;
}

const Scorer& scorer_for(const Kernels& kernels, FormatId format) {
  const Scorer& scorer = kernels.scorers[static_cast<int>(format)];
  if (!scorer.score) throw std::invalid_argument("no indexer kernel for this key format");
  return scorer;
}

}  // namespace npu_ops
