// bfloat16 matrices in 12 bits a weight, without loss. See twelve_bit.py for the layout.
#pragma once

#include <bit>

#include "few_rows.h"

namespace ce {

// A group is four levels of a panel's depth, in the room of three.
static_assert(kGroup == 4);
constexpr int kGroupBytes = 3 * kPanel * 2;

// The codes of a group's level, from its three rows. V holds one code, or pairs of them.
template <class V>
CE_INLINE V codes_of(int level, V a, V b, V c) {
  constexpr uint32_t twice = sizeof(V) == 2 ? 1 : 0x10001;
  if (level < 3) return (level == 0 ? a : level == 1 ? b : c) & 0x87ff * twice;
  return (a >> 11 & 0x000f * twice) | (b >> 7 & 0x00f0 * twice) | (c >> 3 & 0x0700 * twice) | (c << 1 & 0x8000 * twice);
}

// kPair weights of a level, but for their escapes.
CE_INLINE BitVec weights_of(int level, const char* group, const uint16_t* offsets) {
  auto row = [&](int i) { return load_as<BitVec>(group + i * kPanel * 2); };
  return codes_of(level, row(0), row(1), row(2)) + load_as<BitVec>(offsets);
}

// Reads a chunk of a panel that has no escapes.
struct TwelveBitChunk {
  using Weight = BFloat16;
  static constexpr int kLevelBytes = kGroupBytes / kGroup, kAccumulatedPairs = kTileRows / 3 * 2;
  const char* codes;
  const uint16_t* offsets;

  CE_INLINE void skip_pairs(int pairs) { codes += pairs * kPair * 2, offsets += pairs * kPair; }
  CE_INLINE void next_group() { codes += kGroupBytes; }
  CE_INLINE void load(int level, int pair, Vec& a, Vec& b) const {
    const BitVec bits = weights_of(level, codes + pair * kPair * 2, offsets + pair * kPair);
    a = (Vec)(bits << 16);
    b = (Vec)(bits & 0xffff0000u);
  }
};

struct Escape {
  int32_t place;  // in its panel's [depth, kPanel], ascending
  int32_t bits;
};

struct TwelveBitMatrix {
  int64_t panels, depth;
  char* codes;
  uint16_t* offsets;
  int64_t* starts;  // of each panel's escapes
  Escape* escapes;

  explicit TwelveBitMatrix(void* bytes)
      : panels(static_cast<int64_t*>(bytes)[0]),
        depth(static_cast<int64_t*>(bytes)[1]),
        codes(static_cast<char*>(bytes) + 64),
        offsets(reinterpret_cast<uint16_t*>(codes + panels * panel_bytes())),
        starts(reinterpret_cast<int64_t*>(offsets + panels * kPanel)),
        escapes(reinterpret_cast<Escape*>(starts + panels + 1)) {}

  int64_t panel_bytes() const { return depth / kGroup * kGroupBytes; }
  char* panel(int64_t p) const { return codes + p * panel_bytes(); }

  // The levels [first, end) of a panel, as bfloat16. `escape` is the panel's next, and moves past them.
  CE_INLINE void expand(int64_t p, int64_t first, int64_t end, const Escape*& escape, uint16_t* __restrict to,
                        Prefetch ahead = {}) const {
    const char* __restrict from = panel(p) + first / kGroup * kGroupBytes;
    const uint16_t* __restrict own = offsets + p * kPanel;
    for (int64_t k = 0; k < end - first; k += kGroup, from += kGroupBytes, ahead.from += kGroup * ahead.step) {
      __builtin_prefetch(ahead.from, 0, 2);
      CE_UNROLL
      for (int column = 0; column < kPanel; column += kPair) {
        CE_UNROLL
        for (int i = 0; i < kGroup; ++i) {
          const BitVec bits = weights_of(i, from + 2 * column, own + column);
          std::memcpy(to + (k + i) * kPanel + column, &bits, sizeof bits);
        }
      }
    }
    for (; level_of(p, escape) < end; ++escape) to[escape->place - first * kPanel] = escape->bits;
  }

  // The first level of the escape's group, or the depth if the panel has no more.
  int64_t level_of(int64_t p, const Escape* escape) const {
    return escape < escapes + starts[p + 1] ? escape->place / (kGroup * kPanel) * kGroup : depth;
  }

  void read_row(int64_t row, float* to) const {
    const int64_t p = row / kPanel, column = row % kPanel;
    const auto* from = reinterpret_cast<const uint16_t*>(panel(p)) + column;
    auto widened = [](uint32_t bits) { return std::bit_cast<float>(bits << 16); };
    for (int64_t k = 0; k < depth; k += kGroup, from += 3 * kPanel) {
      for (int i = 0; i < kGroup; ++i) {
        to[k + i] = widened(codes_of(i, from[0], from[kPanel], from[2 * kPanel]) + offsets[row]);
      }
    }
    for (const Escape* e = escapes + starts[p]; e < escapes + starts[p + 1]; ++e) {
      if (e->place % kPanel == column) to[e->place / kPanel] = widened(e->bits);
    }
  }
};

// As `tile`, to the bit, from the column `column` of the panel `p` on. It decodes in registers, but for escapes.
// With `Keep`, it leaves those columns in `expanded` as bfloat16, for the panel's other tiles.
template <int Rows, int Pairs, bool Keep = false>
__attribute__((noinline)) void twelve_bit_tile(const float* strips, const TwelveBitMatrix& matrix, int64_t p, int column,
                                               float* out, int64_t out_stride, Prefetch ahead,
                                               uint16_t* __restrict expanded = nullptr) {
  constexpr int kPanels = ceil_div(Pairs, kPairsInPanel);
  Vec sums[Rows][Pairs][2] = {};
  const int64_t depth = matrix.depth, panel_bytes = matrix.panel_bytes();
  const uint16_t* offsets = matrix.offsets + p * kPanel + column;
  const Escape* escapes[kPanels];
  for (int i = 0; i < kPanels; ++i) escapes[i] = matrix.escapes + matrix.starts[p + i];
  auto add_group = [&](int64_t k, auto weights) __attribute__((always_inline)) {
    const float* x = strips + (k & -kStrip) * Rows + (k & (kStrip - 1));
    CE_UNROLL
    for (int pair = 0; pair < Pairs; ++pair) {
      CE_UNROLL
      for (int level = 0; level < kGroup; ++level) {
        const BitVec bits = weights(pair, level);
        if constexpr (Keep) std::memcpy(expanded + (k + level) * kPanel + column + pair * kPair, &bits, sizeof bits);
        const Vec a = (Vec)(bits << 16), b = (Vec)(bits & 0xffff0000u);
        CE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][pair][0] += x[r * kStrip + level] * a;
          sums[r][pair][1] += x[r * kStrip + level] * b;
        }
      }
    }
  };
  for (int64_t k = 0;; k += kGroup) {
    int64_t stop = depth;
    for (int i = 0; i < kPanels; ++i) stop = std::min(stop, matrix.level_of(p + i, escapes[i]));
    const char* group = matrix.panel(p) + k / kGroup * kGroupBytes + 2 * column;
    for (; k < stop; k += kGroup, group += kGroupBytes, ahead.from += kGroup * ahead.step) {
      add_group(k, [&](int pair, int level) __attribute__((always_inline)) {
        const char* from = group + pair / kPairsInPanel * panel_bytes + pair % kPairsInPanel * kPair * 2;
        const char* next = ahead.from + pair / kPairsInPanel * panel_bytes + level * (Keep ? ahead.step * 4 / 3 : 64);
        if (pair % kPairsInPanel == 0 && level < 3) __builtin_prefetch(next, 0, 2);
        return weights_of(level, from, offsets + pair * kPair);
      });
    }
    if (k == depth) break;
    ahead.from += kGroup * ahead.step;
    alignas(64) uint16_t patched[kPanels][kGroup * kPanel];
    for (int i = 0; i < kPanels; ++i) matrix.expand(p + i, k, k + kGroup, escapes[i], patched[i]);
    add_group(k, [&](int pair, int level) __attribute__((always_inline)) {
      return load_as<BitVec>(patched[pair / kPairsInPanel] + level * kPanel + column + pair % kPairsInPanel * kPair);
    });
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int i = 0; i < Pairs; ++i) store_pair<BFloat16>(out + r * out_stride + i * kPair, sums[r][i][0], sums[r][i][1]);
  }
}

}  // namespace ce
