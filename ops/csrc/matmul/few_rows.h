// The tiles for a few rows, as when drafts are verified: a step should cost its memory time or its arithmetic, not both.
//
// Several panels advance side by side, a chunk of their depth at a time. A chunk stays in the L1 cache for all of its
// tiles, and every tile prefetches an equal share of the next chunks, so the memory is never idle. The sums are those
// of `tile`, to the bit.
#pragma once

#include "matmul.h"

namespace ce {

constexpr int kFewRows = 10;
constexpr int kChunkLevels = 64;  // of a panel's depth
constexpr int kGroup = 4;         // levels between two rounds of prefetches
constexpr int kFewRowTiles = ceil_div(kFewRows, kTileRows - 1);

// The sums of a panel so far, as [pairs, rows, 2] for each tile.
struct PanelSums {
  Vec of_tile[kFewRowTiles][kPairsInPanel * kTileRows * 2];
};

// Reads a chunk of a panel that is stored as plain values.
template <class W>
struct PlainChunk {
  using Weight = W;
  static constexpr int kLevelBytes = kPanel * sizeof(W), kAccumulatedPairs = kTileRows;
  const W* values;

  CE_INLINE void skip_pairs(int pairs) { values += pairs * kPair; }
  CE_INLINE void next_group() { values += kGroup * kPanel; }
  CE_INLINE void load(int level, int pair, Vec& a, Vec& b) const { load_pair(values + level * kPanel + pair * kPair, a, b); }
};

template <class W>
CE_INLINE void add_products(Vec (&sums)[2], float x, Vec a, Vec b) {
#if defined(__AVX2__) && defined(__FMA__)
  // Left to itself, GCC moves the sums from register to register, with a fifth of a tile's instructions.
  if constexpr (!std::is_same_v<W, Paired>) {
    asm("vfmadd231ps %3, %2, %0; vfmadd231ps %4, %2, %1" : "+&v"(sums[0]), "+v"(sums[1]) : "v"(splat(x)), "v"(a), "v"(b));
    return;
  }
#endif
  sums[0] = multiply_add<W>(sums[0], x, a);
  sums[1] = multiply_add<W>(sums[1], x, b);
}

// sums += strips * the pairs [first, first + Pairs) of a chunk.
template <int Rows, int Pairs, class Chunk>
__attribute__((noinline)) void chunk_tile(const float* strips, Chunk chunk, int first, int levels, Vec* panel_sums,
                                          StreamPrefetch& shared) {
  constexpr int kRounds = ceil_div(kGroup * Chunk::kLevelBytes * Pairs / kPairsInPanel, 64 * kStreams);
  StreamPrefetch ahead = shared;
  const int64_t step = ceil_div(ahead.step * Pairs, kPairsInPanel * kRounds);
  Vec sums[Pairs][Rows][2];
  Vec* kept = panel_sums + first * Rows * 2;
  CE_UNROLL
  for (int i = 0; i < Pairs * Rows * 2; ++i) sums[i / 2 / Rows][i / 2 % Rows][i % 2] = kept[i];
  chunk.skip_pairs(first);
  for (const float* end = strips + levels * Rows; strips < end; strips += Rows * kStrip) {
    _Pragma("GCC unroll 1")
    for (const float* x = strips; x < strips + kStrip; x += kGroup, chunk.next_group()) {
      CE_UNROLL
      for (int round = 0; round < kRounds; ++round) ahead.advance(step);
      CE_UNROLL
      for (int i = 0; i < Pairs * kGroup; ++i) {
        const int pair = i / kGroup, level = i % kGroup;
        Vec a, b;
        chunk.load(level, pair, a, b);
        CE_UNROLL
        for (int r = 0; r < Rows; ++r) add_products<typename Chunk::Weight>(sums[pair][r], x[r * kStrip + level], a, b);
      }
    }
  }
  CE_UNROLL
  for (int i = 0; i < Pairs * Rows * 2; ++i) kept[i] = sums[i / 2 / Rows][i / 2 % Rows][i % 2];
  shared.from = ahead.from;
}

// The same for all pairs of the chunk. `ahead.step` is what each stream is to advance by for a group of levels.
template <class Chunk>
void multiply_chunk(const float* strips, int rows, Chunk chunk, int levels, Vec* sums, StreamPrefetch& ahead) {
  with_rows<std::min(kTileRows, kFewRows)>(rows, [&](auto height) {
    constexpr int Pairs = height * kPairsInPanel <= Chunk::kAccumulatedPairs ? kPairsInPanel : 1;
    for (int first = 0; first < kPairsInPanel; first += Pairs) {
      chunk_tile<height, Pairs>(strips, chunk, first, levels, sums, ahead);
    }
  });
}

}  // namespace ce
