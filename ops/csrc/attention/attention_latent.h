// Multi-head latent attention (MLA) scores against the values too, and the tiles want what they score transposed.
// So a few blocks at a time are staged as float32 keys and values. All heads share them, which pays for the copy.
#pragma once

#include "paged.h"

namespace ce {

constexpr int kStagedKeys = 64;  // DeepSeek's then take 280 kB, and stay in L2

// to[column, row] = from[row, column], for kLanes of each.
CE_INLINE void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
#if defined(__clang__)
  for (int i = 0; i < kLanes * kLanes; ++i) to[i / kLanes * to_stride + i % kLanes] = from[i % kLanes * from_stride + i / kLanes];
#else
  const IntVec lanes = lane_numbers(), low = (lanes >> 1) + (lanes & 1) * kLanes;
  Vec rows[kLanes], next[kLanes];
  CE_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  CE_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {  // a perfect shuffle, log2(kLanes) times
    CE_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = __builtin_shuffle(rows[i], rows[i + kLanes / 2], low);
      next[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + kLanes / 2], low + kLanes / 2);
    }
    CE_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
  CE_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
#endif
}

// The blocks of the keys [first, end), which lie among the kStagedKeys from `base` on.
template <class C>
PagedHead<float> stage_latents(const PagedHead<C>& head, int64_t base, int64_t first, int64_t end) {
  static constexpr int64_t kInOrder[kStagedKeys / kBlock] = {0, 1, 2, 3};
  const int64_t size = head.value_size, width = head.key_size + size, whole = size / kLanes * kLanes;
  float *keys = scratch<struct StagedKeys>(kStagedKeys * width), *values = scratch<struct StagedValues>(kStagedKeys * size);
  for (int64_t at = first / kBlock * kBlock; at < end; at += kBlock) {
    float *key = keys + (at - base) * width, *value = values + (at - base) * size, *scored = key + head.key_size * kBlock;
    for (int64_t i = 0; i < head.key_size * kBlock; i += kLanes) {
      Vec features = load(head.key(at) + i);
      if constexpr (kIsInt8<C>) features *= load(head.key_scale(at) + i % kBlock);
      store(key + i, features);
    }
    for (int64_t row = 0; row < kBlock; ++row) {
      const C *from = head.value(at + row), *next = at + kBlock < end ? head.value(at + kBlock + row) : from;
      float factor = 1;
      if constexpr (kIsInt8<C>) factor = *head.value_scale(at + row);
      for (int64_t d = 0; d < whole; d += kLanes) {
        __builtin_prefetch(next + d, 0, 2);
        store(value + row * size + d, load(from + d) * factor);
      }
      for (int64_t d = whole; d < size; ++d) scored[d * kBlock + row] = value[row * size + d] = float(from[d]) * factor;
    }
    for (int64_t row = 0; row < kBlock; row += kLanes) {
      for (int64_t d = 0; d < whole; d += kLanes) transpose(value + row * size + d, size, scored + d * kBlock + row, kBlock);
    }
  }
  return {keys, values, width * kBlock, size * kBlock, width, size, kInOrder, base};
}

}  // namespace ce
