// Checks every usable instruction set. Any names given must be exactly those sets, in order, so
// that a run under an emulator cannot pass without the path that it is for.
#include <cstdio>
#include <string>

#include "isa/registry.h"
#include "support.h"

int main(int argc, char** argv) {
  using namespace selftest;
  constexpr uint32_t kSeeds = 150;
  const auto& sets = npu_ops::instruction_sets();
  std::vector<std::string> checked;

  for (const npu_ops::Isa& isa : sets) {
    if (!isa.supported) continue;
    checked.push_back(isa.name);
    uint32_t seed = 0;
    try {
      check_float_codes(*isa.kernels, checked.back() == "avx512_bf16" || checked.back() == "amx");
      check_every_half(*isa.kernels, *sets.back().kernels);
      for (; seed < kSeeds; ++seed) {
        check_indexer(*isa.kernels, *sets.back().kernels, seed);
        check_quantise(*isa.kernels, *sets.back().kernels, seed);
        check_topk(*isa.kernels, seed);
        check_decoder_info(seed);
        check_sines(*isa.kernels, seed);
        check_writers(*isa.kernels, *sets.back().kernels, seed);
        if (seed < kSeeds / 2) check_sparse_attention(*isa.kernels, seed);
        if (seed < kSeeds / 3) {
          check_compress(*isa.kernels, seed);
          check_compressed_attention(*isa.kernels, seed);
          check_mxfp4_indexer(*isa.kernels, seed);
        }
        if (seed < kSeeds / 2) check_cache(*isa.kernels, *sets.back().kernels, seed);
      }
    } catch (const std::exception& error) {
      std::printf("%s: FAILED at seed %u: %s\n", isa.name, seed, error.what());
      return 1;
    }
    std::printf("%s: ok\n", isa.name);
  }

  if (argc > 1 && checked != std::vector<std::string>(argv + 1, argv + argc)) {
    std::printf("FAILED: these are not the instruction sets that were asked for\n");
    return 1;
  }
  return 0;
}
