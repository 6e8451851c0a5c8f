// flags: -mavx2 -mfma -mf16c -falign-loops=64
// Unaligned, the int8 loops run up to 4% slower on Zen 3, depending on where they happen to lie.
#include "isa/x86_64/avx2_int8.h"
#include "kernels/table.h"

namespace npu_ops {
namespace {

using Int8Tile = PairedKeyTile<WinogradDot, Avx2ModularDot>;
constexpr Scorer kWideInt8 = make_scorer<KeyTile<WinogradFormat>>();

}  // namespace

extern constexpr Kernels kAvx2 = make_kernels(make_scorer<Int8Tile>(Int8Tile::kWidest, &kWideInt8));

}  // namespace npu_ops
