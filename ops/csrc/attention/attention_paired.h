// The QK and PV matmuls of attention_tile.h on AVX512-BF16, for a query and a cache that are both in bfloat16.
#pragma once

#include "paged.h"
#include "paired.h"

namespace ce {

#ifdef CE_PAIRED
// Queries are [key_size / 2, Rows] of Paired, and are not scaled yet.
template <int Rows, class Prefetcher>
__attribute__((noinline)) void score_paired_keys(const float* queries, const PagedHead<BFloat16>& head, int64_t key,
                                                 int64_t end, float scale, float* scores, Prefetcher& shared) {
  const BFloat16 *low = head.key(key), *high = head.key(key + kLanes < end ? key + kLanes : key);
  Prefetcher prefetcher = shared;
  Vec sums[Rows][2] = {};
  for (int64_t d = 0; d < head.key_size; d += 2, queries += Rows) {
    prefetcher.template step<Paired>();
    const Vec a = interleaved(low + d * kBlock), b = interleaved(high + d * kBlock);
    CE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] = add_pairs(sums[r][0], queries[r], a);
      sums[r][1] = add_pairs(sums[r][1], queries[r], b);
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    store(scores + r * kSpan, sums[r][0] * scale), store(scores + r * kSpan + kLanes, sums[r][1] * scale);
  }
  shared = prefetcher;
}

// Two vectors of each row. Weights are [Rows, kSpan / 2] of Paired.
template <int Rows, class Prefetcher>
__attribute__((noinline)) void add_paired_values(const float* weights, const PagedHead<BFloat16>& head, int64_t base,
                                                 int64_t first, int64_t end, int64_t column, const float* decay,
                                                 float* out, Prefetcher& shared) {
  const int64_t size = head.value_size;
  Prefetcher prefetcher = shared;
  Vec sums[Rows][2] = {};
  int64_t key = first / 2 * 2;
  for (weights += (key - base) / 2; key < end;) {
    const BFloat16* value = head.value(key) + column;
    for (const int64_t stop = std::min(end, (key / kBlock + 1) * kBlock); key < stop; key += 2, value += 2 * size) {
      prefetcher.template step<Paired>();
      // A slot past the end may hold anything, and NaN times a weight of zero is not zero.
      Vec a, b;
      interleave(load_as<__m512i>(value), load_as<__m512i>(key + 1 < end ? value + size : value), a, b);
      CE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[r][0] = add_pairs(sums[r][0], weights[r * kSpan / 2], a);
        sums[r][1] = add_pairs(sums[r][1], weights[r * kSpan / 2], b);
      }
      ++weights;
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float added[2 * kLanes], *to = out + r * size + column;
    store_in_order(added, sums[r][0], sums[r][1]);
    store(to, load(to) * decay[r] + load(added));
    store(to + kLanes, load(to + kLanes) * decay[r] + load(added + kLanes));
  }
  shared = prefetcher;
}
#endif

}  // namespace ce
