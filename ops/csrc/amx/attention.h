// The QK and PV matmuls of attention_tile.h on AMX, for a query and a cache that are both in bfloat16.
#pragma once

#include "amx/bfloat16.h"
#include "attention/paged.h"

namespace ce::amx {

static_assert(kTileRows <= kRows && kSpan <= kChunk && kPanel == 2 * kBlock);

constexpr bool fits_attention(int64_t key_size, int64_t value_size) {
  return key_size % kDepth == 0 && value_size % kPanel == 0;
}

// scores[count, kPanel] of the keys from `key` on. Only the blocks that hold some of [first, end) are read.
// Queries are rows of bfloat16, `key_size` floats apart, and are not scaled yet.
template <class Prefetcher>
void score_keys(Tiles& tiles, const float* queries, int count, const PagedHead<BFloat16>& head, int64_t key,
                int64_t first, int64_t end, float scale, float* scores, Prefetcher& prefetcher) {
  const BFloat16* low = head.key(key + kBlock > first ? key : key + kBlock);
  const BFloat16* high = key + kBlock < end ? head.key(key + kBlock) : low;
  alignas(64) BFloat16 gathered[kChunk][kPanel];
  alignas(64) float sums[kRows * kPanel];
  PairedChunk chunk;
  for (int64_t d = 0; d < head.key_size; d += kChunk) {
    const int levels = std::min<int64_t>(kChunk, head.key_size - d);
    for (int level = 0; level < levels; ++level) {
      prefetcher.template step<BFloat16>();
      std::copy_n(low + (d + level) * kBlock, kBlock, gathered[level]);
      std::copy_n(high + (d + level) * kBlock, kBlock, gathered[level] + kBlock);
    }
    chunk.set(levels, [&](int level) { return gathered[level]; });
    multiply(tiles, reinterpret_cast<const BFloat16*>(queries) + d, 2 * head.key_size, count, chunk, sums, d == 0);
  }
  for (int r = 0; r < count; ++r) {
    float* row = sums + r * kPanel;
    for (int c = 0; c < kPanel; c += kLanes) store(row + c, load(row + c) * scale);
    store_row(scores + r * kSpan, row);
  }
}

// out[count, value_size] = out * decay + weights * the values of the keys [first, end).
// `weights` are [count, kSpan] from the key `base` on, and are zero outside those keys, up to a whole step.
template <class Prefetcher>
void add_values(Tiles& tiles, const float* weights, int count, const PagedHead<BFloat16>& head, int64_t base,
                int64_t first, int64_t end, const float* decay, float* out, Prefetcher& prefetcher) {
  alignas(64) BFloat16 rounded[kRows][kSpan];
  for (int r = 0; r < count; ++r) convert(weights + r * kSpan, ceil_div(end - base, kDepth) * kDepth, rounded[r]);
  const BFloat16* values[kSpan];
  for (int64_t key = base; key < end; ++key) values[key - base] = key < first ? nullptr : head.value(key);
  alignas(64) float sums[kRows * kPanel];
  PairedChunk chunk;
  for (int64_t column = 0; column < head.value_size; column += kPanel) {
    chunk.set(end - base, [&](int level) {
      prefetcher.template step<BFloat16>();
      return values[level] ? values[level] + column : nullptr;
    });
    multiply(tiles, rounded[0], kSpan, count, chunk, sums, true);
    for (int r = 0; r < count; ++r) {
      float added[kPanel];
      float* to = out + r * head.value_size + column;
      store_row(added, sums + r * kPanel);
      for (int c = 0; c < kPanel; c += kLanes) store(to + c, load(to + c) * decay[r] + load(added + c));
    }
  }
}

}  // namespace ce::amx
