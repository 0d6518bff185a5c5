// The matmul of float32 rows and weights packed in panels, [panels, depth, kPanel], on one thread.
//
// Every output is summed over the depth in one order, whatever the tile: a row's result does not depend on its batch.
#pragma once

#include "paired.h"
#include "tensor.h"

namespace ce {

constexpr int kPanel = 32;                    // PANEL in linear.py
constexpr int kPair = 2 * kLanes;             // columns in two vectors
constexpr int kPairsInPanel = kPanel / kPair;
constexpr int kStrip = 16;                    // rows are copied as [depth / kStrip, rows, kStrip]

// Two bfloat16 share a 32-bit lane, so a shift and a mask widen them: `a` gets the even columns, `b` the odd.
template <class W>
CE_INLINE void load_pair(const W* from, Vec& a, Vec& b) {
  if constexpr (std::is_same_v<W, BFloat16>) {
    const BitVec bits = load_as<BitVec>(from);
    a = (Vec)(bits << 16);
    b = (Vec)(bits & 0xffff0000u);
  } else {
    a = load(from);
    b = load(from + kLanes);
  }
}

template <class W>
CE_INLINE void store_pair(float* to, Vec a, Vec b) {
  if constexpr (std::is_same_v<W, BFloat16>) {
#if defined(__clang__)
    for (int i = 0; i < kLanes; ++i) to[2 * i] = a[i], to[2 * i + 1] = b[i];
#else
    const IntVec lanes = lane_numbers(), low = (lanes >> 1) + (lanes & 1) * kLanes;
    store(to, __builtin_shuffle(a, b, low));
    store(to + kLanes, __builtin_shuffle(a, b, low + kLanes / 2));
#endif
  } else {
    store(to, a);
    store(to + kLanes, b);
  }
}

template <class W>
CE_INLINE Vec multiply_add(Vec sums, float x, Vec weights) {
  return sums + x * weights;
}

// As Paired, rows of bfloat16 and panels of it have half the depth.
#ifdef CE_PAIRED
template <>
CE_INLINE void load_pair(const Paired* from, Vec& a, Vec& b) {
  interleave(load_as<__m512i>(from), load_as<__m512i>(from + kLanes), a, b);
}
template <>
CE_INLINE void store_pair<Paired>(float* to, Vec a, Vec b) {
  store_in_order(to, a, b);
}
template <>
CE_INLINE Vec multiply_add<Paired>(Vec sums, float x, Vec weights) {
  return add_pairs(sums, x, weights);
}
#endif

// Copies rows into strips, which a tile then reads through one pointer. `row(r)` is the address of row r.
template <class RowAt>
CE_INLINE void copy_to_strips(float* strips, int rows, int64_t depth, RowAt row) {
  for (int r = 0; r < rows; ++r) {
    const float* from = row(r);
    float* to = strips + r * kStrip;
    int64_t k = 0;
    for (; k + kStrip <= depth; k += kStrip) std::memcpy(to + k * rows, from + k, kStrip * sizeof(float));
    if (k < depth) std::memcpy(to + k * rows, from + k, (depth - k) * sizeof(float));
  }
}

constexpr int64_t strip_floats(int64_t rows, int64_t depth) { return rows * ceil_div(depth, kStrip) * kStrip; }

// Memory to pull into the cache during a tile: `step` bytes further with each level of depth.
struct Prefetch {
  const char* from;
  int64_t step;
};

// A core gets more bandwidth from several sequential streams than from one.
constexpr int kStreams = kLanes >= 8 ? 3 : 1;

// The same for kStreams streams, which lie `stride` bytes apart.
struct StreamPrefetch {
  const char* from;
  int64_t stride, step;

  CE_INLINE void advance(int64_t bytes) {
    CE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(from + stream * stride, 0, 2);
    from += bytes;
  }
};

// out[Rows, Pairs * kPair] = strips * weights. Pairs past the first panel continue in the next.
template <class W, int Rows, int Pairs>
__attribute__((noinline)) void tile(const float* strips, const W* weights, int64_t depth, float* out,
                                    int64_t out_stride, Prefetch ahead) {
  Vec sums[Rows][Pairs][2] = {};
  const int64_t panel_size = depth * kPanel;
  for (int64_t k = 0; k < depth; k += kStrip, strips += Rows * kStrip) {
    const float* end = strips + std::min<int64_t>(kStrip, depth - k);
    _Pragma("GCC unroll 2")
    for (const float* x = strips; x < end; ++x, weights += kPanel, ahead.from += ahead.step) {
      CE_UNROLL
      for (int p = 0; p < Pairs; ++p) {
        const int64_t offset = p / kPairsInPanel * panel_size + p % kPairsInPanel * kPair;
        if (p % kPairsInPanel == 0) {
          __builtin_prefetch(ahead.from + offset * sizeof(W), 0, 2);
          if constexpr (sizeof(W) == 4) __builtin_prefetch(ahead.from + offset * sizeof(W) + 64, 0, 2);
        }
        Vec a, b;
        load_pair(weights + offset, a, b);
        CE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][p][0] = multiply_add<W>(sums[r][p][0], x[r * kStrip], a);
          sums[r][p][1] = multiply_add<W>(sums[r][p][1], x[r * kStrip], b);
        }
      }
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int p = 0; p < Pairs; ++p) store_pair<W>(out + r * out_stride + p * kPair, sums[r][p][0], sums[r][p][1]);
  }
}

// out[rows, kPanel] = strips * one panel, for up to kTileRows rows.
template <class W>
void panel_matmul(const float* strips, int rows, const W* panel, int64_t depth, float* out, int64_t out_stride,
                   Prefetch ahead) {
  with_rows(rows, [&](auto height) {
    constexpr int Pairs = height * kPairsInPanel <= kTileRows ? kPairsInPanel : 1;
    const int64_t step = ceil_div(ahead.step * Pairs, kPairsInPanel);  // each pass prefetches its part
    for (int p = 0; p < kPairsInPanel; p += Pairs, ahead.from += step * depth) {
      tile<W, height, Pairs>(strips, panel + p * kPair, depth, out + p * kPair, out_stride, {ahead.from, step});
    }
  });
}

}  // namespace ce
