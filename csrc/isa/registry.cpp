#include "isa/registry.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace npu_ops {

extern const Kernels kScalar, kAvx2, kAvx512, kNeonDotprod;
extern const Upgrade kAvx512Vnni, kAvx512Bf16, kAmx;

namespace {

#if defined(__x86_64__)
Kernels upgraded(Kernels kernels, const Upgrade& upgrade) {
  const auto replace = [&](FormatId id, const Scorer& scorer) {
    if (scorer.score) kernels.scorers[static_cast<int>(id)] = scorer;
  };
  replace(FormatId::kInt8, upgrade.int8);
  replace(FormatId::kFloat8, upgrade.float8);
  replace(FormatId::kBFloat16, upgrade.bfloat16);
  if (upgrade.pairs) kernels.attention.pairs = upgrade.pairs;
  if (upgrade.matrices) kernels.attention.matrices = upgrade.matrices;
  if (upgrade.codes) kernels.attention.codes = upgrade.codes;
  return kernels;
}

// Linux kills a process that uses the tile registers without asking. Its permission covers every
// thread, present or future, and forked children.
bool obtain_amx() {
#if defined(NPU_OPS_SIMULATED_AMX)
  return true;
#else
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  static const Kernels with_vnni = upgraded(kAvx512, kAvx512Vnni);
  static const Kernels with_bf16 = upgraded(with_vnni, kAvx512Bf16);
  static const Kernels with_amx = upgraded(with_bf16, kAmx);
  found.push_back({"amx", bf16 && obtain_amx(), &with_amx});
  found.push_back({"avx512_bf16", bf16, &with_bf16});
  found.push_back({"avx512_vnni", vnni, &with_vnni});
  found.push_back({"avx512", avx512, &kAvx512});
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

const Scorer& scorer_for(const Kernels& kernels, FormatId format, int64_t width) {
  const Scorer& scorer = kernels.scorers[static_cast<int>(format)];
  if (!scorer.score) throw std::invalid_argument("no indexer kernel for this key format");
  return width <= scorer.widest ? scorer : *scorer.wider;
}

}  // namespace npu_ops
