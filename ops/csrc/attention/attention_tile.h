// Flash attention of a few query rows over a range of paged keys, with an online softmax, on one thread.
//
// A row is one head of one token. All heads of a GQA group are rows of the same tile, so they share each load of
// K and V. Keys are stored transposed within a block, which puts adjacent keys in a vector's lanes.
#pragma once

#include <cmath>

#include "amx/attention.h"
#include "attention_paired.h"

namespace ce {

// The online softmax of one row, which sees the keys [first, end).
struct Row {
  int64_t first, end;
  float top = -kInfinity, total = 0;
};

// scores[Rows, 2 * kLanes] of the keys from `key` on. Queries are [key_size, Rows].
template <class C, int Rows, class Prefetcher>
__attribute__((noinline)) void score_keys(const float* queries, const PagedHead<C>& head, int64_t key, int64_t end,
                                          float* scores, Prefetcher& shared) {
  const int64_t second = key + kLanes < end ? key + kLanes : key;
  const C *low = head.key(key), *high = head.key(second);
  Prefetcher prefetcher = shared;
  Vec sums[Rows][2] = {};
  for (int64_t d = 0; d < head.key_size; ++d) {
    prefetcher.template step<C>();
    const Vec a = load(low + d * kBlock), b = load(high + d * kBlock);
    CE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] += queries[d * Rows + r] * a;
      sums[r][1] += queries[d * Rows + r] * b;
    }
  }
  if constexpr (kIsInt8<C>) {
    CE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][0] *= load(head.key_scale(key)), sums[r][1] *= load(head.key_scale(second));
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) store(scores + r * kSpan, sums[r][0]), store(scores + r * kSpan + kLanes, sums[r][1]);
  shared = prefetcher;
}

// Adds the weighted values of the keys [first, end) to Vecs vectors of each row. weights[0] belongs to key `base`.
template <class C, int Rows, int Vecs, class Prefetcher>
__attribute__((noinline)) void add_values(const float* weights, const PagedHead<C>& head, int64_t base, int64_t first,
                                          int64_t end, int64_t column, const float* decay, float* out, Prefetcher& shared) {
  const int64_t size = head.value_size;
  Prefetcher prefetcher = shared;
  Vec sums[Rows][Vecs];
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int v = 0; v < Vecs; ++v) sums[r][v] = load(out + r * size + column + v * kLanes) * decay[r];
  }
  for (int64_t key = first; key < end;) {
    const C* value = head.value(key) + column;
    for (const int64_t stop = std::min(end, (key / kBlock + 1) * kBlock); key < stop; ++key, value += size) {
      prefetcher.template step<C>();
      // Row by row, so that only one weight needs a register at a time.
      Vec loaded[Vecs];
      CE_UNROLL
      for (int v = 0; v < Vecs; ++v) loaded[v] = load(value + v * kLanes);
      CE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        CE_UNROLL
        for (int v = 0; v < Vecs; ++v) sums[r][v] += weights[r * kSpan + key - base] * loaded[v];
      }
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int v = 0; v < Vecs; ++v) store(out + r * size + column + v * kLanes, sums[r][v]);
  }
  shared = prefetcher;
}

// Turns one row's scores for the keys [base, base + count) into weights. Returns the factor for its earlier sums.
// Those from `stop` on only pad the last vectors, even where the row sees such keys in a later span.
inline float update_softmax(Row& row, float* scores, int64_t base, int count, int64_t stop, float softcap) {
  stop = std::min(stop, row.end);
  if (softcap > 0) {
    for (int i = 0; i < count; i += kLanes) store(scores + i, tanh(load(scores + i) / softcap) * softcap);
  }
  if (row.first > base || stop < base + count) {
    // Selected, not added: an unwritten slot of a block may hold anything.
    const int first = std::clamp<int64_t>(row.first - base, 0, count), end = std::clamp<int64_t>(stop - base, 0, count);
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

struct Scoring {
  float scale, softcap;
  bool paired;                  // see attention_paired.h. If not, the queries are scaled already
  amx::Tiles* tiles = nullptr;  // if pairs are multiplied on AMX
};

// Advances up to kTileRows rows, in order of position, over the keys [base, base + span). `out` is [count, value_size].
template <class C, class Prefetcher>
void attend_span(const float* queries, Row* rows, int count, const PagedHead<C>& head, int64_t base, Scoring scoring,
                 float* out, Prefetcher prefetcher, int64_t span = kSpan) {
  const int64_t first = std::max(base, rows[0].first), end = std::min(base + span, rows[count - 1].end);
  if (first >= end) return;
  // AMX sums its keys by the step, so those lie where they would for any other rows.
  const bool on_amx = amx::kIsOn && scoring.paired;
  base = on_amx ? first / amx::kDepth * amx::kDepth : first / kBlock * kBlock;
  const int scored = on_amx ? ceil_div(end - base, kPanel) * kPanel : ceil_div(end - base, kPair) * kPair;
  alignas(64) float scores[kTileRows * kSpan + 2 * kLanes];
  float decay[kTileRows];
  auto weigh = [&] {
    for (int r = 0; r < count; ++r) decay[r] = update_softmax(rows[r], scores + r * kSpan, base, scored, end, scoring.softcap);
    for (int i = 0; kIsInt8<C> && base + i < end; i += kLanes) {  // the values' scales go into the weights
      const Vec scales = load(head.value_scale(base + i));
      for (int r = 0; r < count; ++r) store(scores + r * kSpan + i, load(scores + r * kSpan + i) * scales);
    }
  };
  if constexpr (amx::kIsOn && std::is_same_v<C, BFloat16>) {
    if (on_amx) {
      for (int i = 0; i < scored; i += kPanel) {
        amx::score_keys(*scoring.tiles, queries, count, head, base + i, first, end, scoring.scale, scores + i, prefetcher);
      }
      weigh();
      return amx::add_values(*scoring.tiles, scores, count, head, base, first, end, decay, out, prefetcher);
    }
  }
  int64_t column = 0;
  with_rows(count, [&](auto height) {
#ifdef CE_PAIRED
    if constexpr (!amx::kIsOn && std::is_same_v<C, BFloat16>) {
      if (scoring.paired) {
        for (int i = 0; i < scored; i += 2 * kLanes) {
          score_paired_keys<height>(queries, head, base + i, end, scoring.scale, scores + i, prefetcher);
        }
        weigh();
        alignas(64) float weights[height * kSpan / 2];
        for (int r = 0; r < height; ++r) {
          for (int i = r * kSpan; i < r * kSpan + scored; i += 2 * kLanes) store(weights + i / 2, rounded_pairs(scores + i));
        }
        for (; column + 2 * kLanes <= head.value_size; column += 2 * kLanes) {
          add_paired_values<height>(weights, head, base, first, end, column, decay, out, prefetcher);
        }
        return;
      }
    }
#endif
    for (int i = 0; i < scored; i += 2 * kLanes) {
      score_keys<C, height>(queries, head, base + i, end, scores + i, prefetcher);
    }
    weigh();
    for (; column + 2 * kLanes <= head.value_size; column += 2 * kLanes) {
      add_values<C, height, 2>(scores, head, base, first, end, column, decay, out, prefetcher);
    }
  });
  for (; column + kLanes <= head.value_size; column += kLanes) {
    for (int r = 0; r < count; ++r) {
      float* sums = out + r * head.value_size;
      add_values<C, 1, 1>(scores + r * kSpan, head, base, first, end, column, decay + r, sums, prefetcher);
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
