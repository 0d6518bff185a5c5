// `integer_tile` for 16 rows, on AMX. A group's sum is exact, so the two give the same bits and may share a block.
#pragma once

#include "amx/tiles.h"
#include "matmul/integer_tile.h"

namespace ce::amx {

// sums[kRows, kPanel] += x[kRows, steps] * levels, which are whole bytes. Their quads are right tiles as they lie.
// `tiles` must be shaped for a depth of Group bytes.
template <int Group, bool Offsets>
__attribute__((noinline)) void integer_tile(Tiles& tiles, const Int8Step* x, const char* levels, int steps,
                                            const Affine& affine, float* sums, PanelPrefetch& ahead) {
  constexpr int kGroups = kStep / Group;
  alignas(64) int32_t dots[kChunkSteps * kGroups][kRows][kPanel];
  // Tiles are not renamed, so even and odd groups take different ones, and can overlap.
  auto multiply_group = [&](auto parity, int group) CE_INLINED {
    constexpr int Sums = kSums + 2 * parity, Left = kLeft + parity;
    const char* quads = levels + group * Group / 4 * kQuadBytes;
    tiles.zero<Sums>();
    tiles.zero<Sums + 1>();
    tiles.load<Left>(x[group / kGroups].values + group % kGroups * Group, kChunkSteps * sizeof(Int8Step));
    tiles.load<kRight>(quads, kQuadBytes);
    tiles.add_byte_products<Sums, Left, kRight>();
    tiles.load<kRight + 1>(quads + kRowBytes, kQuadBytes);
    tiles.add_byte_products<Sums + 1, Left, kRight + 1>();
    tiles.store<Sums>(dots[group][0], sizeof dots[0][0]);
    tiles.store<Sums + 1>(dots[group][0] + kPanel / 2, sizeof dots[0][0]);
  };
  for (int group = 0; group < steps * kGroups; group += 2) {
    multiply_group(std::integral_constant<int, 0>{}, group);
    if (group + 1 < steps * kGroups) multiply_group(std::integral_constant<int, 1>{}, group + 1);
  }
  for (int r = 0; r < kRows; ++r) {
    ahead.keep_up(steps * kVecs);
    Vec totals[kVecs];
    std::memcpy(totals, sums + r * kPanel, sizeof totals);
    for (int group = 0; group < steps * kGroups; ++group) {
      const Int8Step& own = x[r * kChunkSteps + group / kGroups];
      const int half = group % kGroups;
      CE_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        const IntVec dot = load_as<IntVec>(dots[group][r] + v * kLanes) + (Offsets ? 0 : own.starts[half]);
        add_group<Offsets>(totals[v], dot, own, half, affine, group, v);
      }
    }
    std::memcpy(sums + r * kPanel, totals, sizeof totals);
  }
}

}  // namespace ce::amx
