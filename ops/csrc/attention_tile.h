// Attention of a few query rows over a range of paged keys, with a running softmax, on one thread.
//
// A row is one head of one token. All heads of a query group are rows of the same tile, so they share each load of
// K and V. Keys are stored transposed within a block, which puts neighbouring keys in a vector's lanes.
#pragma once

#include <cmath>

#include "tensor.h"

namespace ce {

constexpr int kBlock = 16;  // BLOCK_SIZE in metadata/plan.py
constexpr int kSpan = 128;  // keys scored between two updates of the softmax

// One KV head of one sequence.
template <class C>
struct PagedHead {
  const C *keys, *values;  // [block, key_size, kBlock] and [block, kBlock, value_size]
  int64_t key_stride, value_stride, key_size, value_size;
  const int64_t* table;

  const C* key(int64_t position) const { return keys + table[position / kBlock] * key_stride + position % kBlock; }
  const C* value(int64_t position) const {
    return values + table[position / kBlock] * value_stride + position % kBlock * value_size;
  }
};

// The running softmax of one row, which sees the keys [first, end).
struct Row {
  int64_t first, end;
  float top = -kInfinity, total = 0;
};

// scores[Rows, 2 * kLanes] of the keys from `key` on. Queries are [key_size, Rows]. A decode has little arithmetic
// to hide its loads behind, so it fetches the values that belong to these keys, and the next keys, as it goes.
template <class C, int Rows>
__attribute__((noinline)) void score_keys(const float* queries, const PagedHead<C>& head, int64_t key, int64_t end,
                                          float* scores) {
  auto clamp = [&](int64_t position) { return position < end ? position : key; };
  const C *low = head.key(key), *high = head.key(clamp(key + kLanes));
  const C *next_low = head.key(clamp(key + 2 * kLanes)), *next_high = head.key(clamp(key + 3 * kLanes));
  const C *value_low = head.value(key), *value_high = head.value(clamp(key + kLanes));
  Vec sums[Rows][2] = {};
  for (int64_t d = 0; d < head.key_size; ++d) {
    if constexpr (Rows < kTileRows) {
      __builtin_prefetch(next_low + d * kBlock, 0, 2);
      if constexpr (kLanes == kBlock) __builtin_prefetch(next_high + d * kBlock, 0, 2);
      __builtin_prefetch(value_low + d * kLanes, 0, 2);
      __builtin_prefetch(value_high + d * kLanes, 0, 2);
    }
    const Vec a = load(low + d * kBlock), b = load(high + d * kBlock);
    CE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] += queries[d * Rows + r] * a;
      sums[r][1] += queries[d * Rows + r] * b;
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) store(scores + r * kSpan, sums[r][0]), store(scores + r * kSpan + kLanes, sums[r][1]);
}

// Adds the weighted values of the keys [first, end) to Vecs vectors of each row. weights[0] belongs to key `base`.
template <class C, int Rows, int Vecs>
__attribute__((noinline)) void add_values(const float* weights, const PagedHead<C>& head, int64_t base, int64_t first,
                                          int64_t end, int64_t column, const float* decay, float* out) {
  const int64_t size = head.value_size;
  Vec sums[Rows][Vecs];
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int v = 0; v < Vecs; ++v) sums[r][v] = load(out + r * size + column + v * kLanes) * decay[r];
  }
  for (int64_t key = first; key < end;) {
    const C* value = head.value(key) + column;
    for (const int64_t stop = std::min(end, (key / kBlock + 1) * kBlock); key < stop; ++key, value += size) {
      CE_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        const Vec loaded = load(value + v * kLanes);
        CE_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][v] += weights[r * kSpan + key - base] * loaded;
      }
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int v = 0; v < Vecs; ++v) store(out + r * size + column + v * kLanes, sums[r][v]);
  }
}

// Turns one row's scores for the keys [base, base + count) into weights. Returns the factor for its earlier sums.
inline float update_softmax(Row& row, float* scores, int64_t base, int count, float softcap) {
  if (softcap > 0) {
    for (int i = 0; i < count; i += kLanes) store(scores + i, tanh(load(scores + i) / softcap) * softcap);
  }
  if (row.first > base || row.end < base + count) {
    // Selected, not added: an unwritten slot of a block may hold anything.
    const int first = std::clamp<int64_t>(row.first - base, 0, count), end = std::clamp<int64_t>(row.end - base, 0, count);
    for (int i = 0; i < count; i += kLanes) {
      const IntVec index = lane_numbers() + i;
      store(scores + i, (index >= first) & (index < end) ? load(scores + i) : splat(-kInfinity));
    }
  }
  Vec tops = splat(row.top), total = {};
  for (int i = 0; i < count; i += kLanes) tops = max(tops, load(scores + i));
  const float top = max_of(tops), shift = top == -kInfinity ? 0 : top;
  for (int i = 0; i < count; i += kLanes) {
    const Vec weight = exp_nonpositive(load(scores + i) - shift);
    store(scores + i, weight);
    total += weight;
  }
  const float decay = top == row.top ? 1.0f : std::exp(row.top - shift);
  row.total = row.total * decay + sum_of(total);
  row.top = top;
  return decay;
}

// Advances up to kTileRows rows, in order of position, over the keys [base, base + kSpan). `out` is [count, value_size].
template <class C>
void attend_span(const float* queries, Row* rows, int count, const PagedHead<C>& head, int64_t base, float softcap,
                 float* out) {
  const int64_t first = std::max(base, rows[0].first), end = std::min(base + kSpan, rows[count - 1].end);
  if (first >= end) return;
  base = first / kBlock * kBlock;
  const int scored = ceil_div(end - base, 2 * kLanes) * 2 * kLanes;
  alignas(64) float scores[kTileRows * kSpan + 2 * kLanes];
  float decay[kTileRows];
  with_rows(count, [&](auto height) {
    for (int i = 0; i < scored; i += 2 * kLanes) score_keys<C, height>(queries, head, base + i, end, scores + i);
  });
  for (int r = 0; r < count; ++r) decay[r] = update_softmax(rows[r], scores + r * kSpan, base, scored, softcap);
  int64_t column = 0;
  with_rows(count, [&](auto height) {
    for (; column + 2 * kLanes <= head.value_size; column += 2 * kLanes) {
      add_values<C, height, 2>(scores, head, base, first, end, column, decay, out);
    }
  });
  for (; column + kLanes <= head.value_size; column += kLanes) {
    for (int r = 0; r < count; ++r) {
      add_values<C, 1, 1>(scores + r * kSpan, head, base, first, end, column, decay + r, out + r * head.value_size);
    }
  }
  for (; column < head.value_size; ++column) {
    for (int r = 0; r < count; ++r) {
      float& sum = out[r * head.value_size + column];
      sum *= decay[r];
      for (int64_t key = first; key < end; ++key) sum += scores[r * kSpan + key - base] * float(head.value(key)[column]);
    }
  }
}

}  // namespace ce
