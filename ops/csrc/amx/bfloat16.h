// The product of bfloat16 rows and kPanel columns on AMX, which linear layers, experts and attention share.
//
// Weights, keys and values keep their layouts, and are held once. AMX wants two levels of depth side by side, so a chunk
// of them is paired up in the L1 cache, once for all the rows that meet it.
#pragma once

#include "amx/tiles.h"
#include "matmul/matmul.h"

namespace ce::amx {

constexpr int kDepth = kRowBytes / sizeof(BFloat16);  // the depth of one instruction
constexpr int kChunk = 8 * kDepth;                    // the most levels that are paired up at once

constexpr int64_t padded_rows(int64_t rows) { return ceil_div(rows, kRows) * kRows; }

// A chunk of [depth, kPanel] as right tiles, with zeros up to a whole step. Columns are in the order of `load_pair`.
struct alignas(64) PairedChunk {
  uint32_t pairs[kChunk / 2][kPanel];
  int steps;

  // `level(k)` is the address of the kPanel values at depth k, or null for zeros.
  template <class LevelAt>
  CE_INLINE void set(int levels, LevelAt level, Prefetch ahead = {}) {
    steps = ceil_div(levels, kDepth);
    for (int k = 0; k < steps * kDepth; k += 2) {
      for (int i = 0; i < 2; ++i, ahead.from += ahead.step) __builtin_prefetch(ahead.from, 0, 2);
      const BFloat16* upper = k < levels ? level(k) : nullptr;
      const BFloat16* lower = k + 1 < levels ? level(k + 1) : nullptr;
      CE_UNROLL
      for (int column = 0; column < kPanel; column += kPair) {
        const BitVec first = upper ? load_as<BitVec>(upper + column) : BitVec{};
        const BitVec second = lower ? load_as<BitVec>(lower + column) : BitVec{};
        const BitVec even = (first & 0xffff) | second << 16;
        const BitVec odd = first >> 16 | (second & 0xffff0000u);
        std::memcpy(&pairs[k / 2][column], &even, sizeof even);
        std::memcpy(&pairs[k / 2][column + kLanes], &odd, sizeof odd);
      }
    }
  }
};

// sums[Height * kRows, kPanel] += left * right, or = if it is the first chunk.
template <int Height>
CE_INLINE void multiply_tiles(Tiles& tiles, const BFloat16* left, int64_t stride, const PairedChunk& right, float* sums,
                              bool is_first) {
  constexpr int64_t kSumBytes = kPanel * sizeof(float);
  auto for_each_sum = [&]<int... I>(std::integer_sequence<int, I...>, auto use) {
    (use(std::integral_constant<int, kSums + I>{}, sums + I / 2 * kRows * kPanel + I % 2 * kPanel / 2), ...);
  };
  constexpr auto kAllSums = std::make_integer_sequence<int, 2 * Height>{};
  for_each_sum(kAllSums, [&](auto tile, float* at) { is_first ? tiles.zero<tile>() : tiles.load<tile>(at, kSumBytes); });
  for (int step = 0; step < right.steps; ++step, left += kDepth) {
    const uint32_t* pairs = right.pairs[step * kDepth / 2];
    tiles.load<kLeft>(left, stride * sizeof(BFloat16));
    tiles.load<kRight>(pairs, sizeof right.pairs[0]);
    tiles.add_bfloat16_products<kSums, kLeft, kRight>();
    tiles.load<kRight + 1>(pairs + kPanel / 2, sizeof right.pairs[0]);
    tiles.add_bfloat16_products<kSums + 1, kLeft, kRight + 1>();
    if constexpr (Height == 2) {
      tiles.load<kLeft + 1>(left + kRows * stride, stride * sizeof(BFloat16));
      tiles.add_bfloat16_products<kSums + 2, kLeft + 1, kRight>();
      tiles.add_bfloat16_products<kSums + 3, kLeft + 1, kRight + 1>();
    }
  }
  for_each_sum(kAllSums, [&](auto tile, float* at) { tiles.store<tile>(at, kSumBytes); });
}

// sums[rows, kPanel] += left * right, or = if it is the first chunk. Both need room for `padded_rows(rows)`, and what the
// padding holds reaches no other row. A row's sums do not depend on its place, so they do not depend on its batch.
inline void multiply(Tiles& tiles, const BFloat16* left, int64_t stride, int64_t rows, const PairedChunk& right,
                     float* sums, bool is_first) {
  int64_t r = 0;
  for (; r + kRows < rows; r += 2 * kRows) {
    multiply_tiles<2>(tiles, left + r * stride, stride, right, sums + r * kPanel, is_first);
  }
  if (r < rows) multiply_tiles<1>(tiles, left + r * stride, stride, right, sums + r * kPanel, is_first);
}

// Writes a row of sums with its columns back in order.
CE_INLINE void store_row(float* to, const float* sums) {
  CE_UNROLL
  for (int column = 0; column < kPanel; column += kPair) {
    store_pair<BFloat16>(to + column, load(sums + column), load(sums + column + kLanes));
  }
}

}  // namespace ce::amx
