// LoRA shrink (`dots`) and expand, for a few rows on one thread. Matrices are row-major and of any size.
//
// An adapter's matrices are read once a step, so they come from memory. Both matmuls prefetch as they go.
#pragma once

#include "tensor.h"

namespace ce {

constexpr int kLoraRows = 4;
constexpr int kDotColumns = kTileRows >= 8 ? 4 : 2;
constexpr int kExpandVecs = kDotColumns;

// Walks through memory that will be needed soon, a cache line a call.
struct Prefetcher {
  const char *at, *end;

  CE_INLINE void advance(int lines) {
    if (at >= end) return;
    CE_UNROLL
    for (int i = 0; i < lines; ++i) __builtin_prefetch(at + 64 * i, 0, 2);
    at += 64 * lines;
  }
};

// out[r][column + c] = x[r] . matrix[column + c], for c < Columns.
template <int Rows, int Columns, class T>
CE_INLINE void dot_tile(const float* const* x, const T* matrix, int64_t depth, int64_t column, float* const* out,
                        Prefetcher& prefetcher) {
  matrix += column * depth;
  Vec sums[Rows][Columns] = {};
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    prefetcher.advance(ceil_div(Columns * kLanes * sizeof(T), 64));
    Vec weights[Columns];
    CE_UNROLL
    for (int c = 0; c < Columns; ++c) weights[c] = load(matrix + c * depth + k);
    CE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec input = load(x[r] + k);
      CE_UNROLL
      for (int c = 0; c < Columns; ++c) sums[r][c] += input * weights[c];
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int c = 0; c < Columns; ++c) out[r][column + c] = sum_of(sums[r][c]);
  }
  for (; k < depth; ++k) {
    for (int r = 0; r < Rows; ++r) {
      for (int c = 0; c < Columns; ++c) out[r][column + c] += x[r][k] * float(matrix[c * depth + k]);
    }
  }
}

// out[r][c] = x[r] . matrix[c], for c in [first, end).
template <int Rows, class T>
__attribute__((noinline)) void dots(const float* const* x, const T* matrix, int64_t depth, int64_t first,
                                    int64_t end, float* const* out, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  for (; first + kDotColumns <= end; first += kDotColumns) {
    dot_tile<Rows, kDotColumns>(x, matrix, depth, first, out, prefetcher);
  }
  for (; first < end; ++first) dot_tile<Rows, 1>(x, matrix, depth, first, out, prefetcher);
  shared = prefetcher;
}

template <int Rows, int Vecs, class T>
CE_INLINE void expand_tile(const float* const* shrunk, int64_t rank, const T* up, int64_t width, int64_t column,
                           float* const* out, Prefetcher& prefetcher) {
  Vec sums[Rows][Vecs] = {};
  for (int64_t k = 0; k < rank; ++k) {
    prefetcher.advance(ceil_div(Vecs * kLanes * sizeof(T), 64));
    CE_UNROLL
    for (int v = 0; v < Vecs; ++v) {
      const Vec weights = load(up + k * width + column + v * kLanes);
      CE_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] += shrunk[r][k] * weights;
    }
  }
  CE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CE_UNROLL
    for (int v = 0; v < Vecs; ++v) {
      float* to = out[r] + column + v * kLanes;
      store(to, load(to) + sums[r][v]);
    }
  }
}

// out[r][c] += shrunk[r] . up[:, c], for c in [first, end).
template <int Rows, class T>
__attribute__((noinline)) void expand(const float* const* shrunk, int64_t rank, const T* up, int64_t width,
                                      int64_t first, int64_t end, float* const* out, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  for (; first + kExpandVecs * kLanes <= end; first += kExpandVecs * kLanes) {
    expand_tile<Rows, kExpandVecs>(shrunk, rank, up, width, first, out, prefetcher);
  }
  for (; first + kLanes <= end; first += kLanes) expand_tile<Rows, 1>(shrunk, rank, up, width, first, out, prefetcher);
  for (; first < end; ++first) {
    for (int r = 0; r < Rows; ++r) {
      float sum = 0;
      for (int64_t k = 0; k < rank; ++k) sum += shrunk[r][k] * float(up[k * width + first]);
      out[r][first] += sum;
    }
  }
  shared = prefetcher;
}

}  // namespace ce
