// Rows times a panel of bfloat16 weights, on AMX.
//
// A float32 activation is exactly the sum of three bfloat16 terms. Each term is multiplied as a row of its own, so the
// result is as accurate as a float32 matmul's.
#pragma once

#include "amx/bfloat16.h"

namespace ce::amx {

template <class X>
constexpr int kTermsOf = std::is_same_v<X, float> ? 3 : 1;

// Takes the leading eight bits of each significand out of `rest`, and returns them as bfloat16.
CE_INLINE ShortVec take_term(Vec& rest) {
  const BitVec leading = (BitVec)rest & 0xffff0000u;
  rest = rest == (Vec)leading ? Vec{} : rest - (Vec)leading;  // an infinity less itself would be NaN
  return __builtin_convertvector(leading >> 16, ShortVec);
}

// Rows of float32 or bfloat16 as left tiles, [chunks, rows * terms, kChunk], which last until this thread makes others.
template <class X>
class SplitRows {
 public:
  static constexpr int kTerms = kTermsOf<X>;

  SplitRows() = default;

  // `row(r)` is the address of row r.
  template <class RowAt>
  SplitRows(int64_t rows, int64_t depth, RowAt row) : rows_(rows), depth_(depth), height_(padded_rows(rows * kTerms)) {
    terms_ = reinterpret_cast<BFloat16*>(scratch<struct Terms>(ceil_div(depth, kChunk) * height_ * kChunk / 2));
    for (int64_t r = 0; r < rows; ++r) {
      const X* from = row(r);
      int64_t k = 0;
      for (; k + kDepth <= depth; k += kDepth) split_step(from + k, r, k);
      if (k == depth) continue;
      X padded[kDepth] = {};  // with zeros, since a stray NaN times a weight of zero would spread
      std::copy(from + k, from + depth, padded);
      split_step(padded, r, k);
    }
  }

  // Writes `width` columns of the product with a panel to each `out(r)`.
  // `fill(chunk, k, levels)` sets the chunk to those levels of the panel, and is called in order.
  template <class Fill, class RowAt>
  void times_panel(Fill fill, int64_t width, RowAt out) const {
    float* sums = scratch<struct TermSums>(height_ * kPanel);
    Tiles tiles(kRowBytes);
    PairedChunk chunk;
    for (int64_t k = 0; k < depth_; k += kChunk) {
      fill(chunk, k, std::min<int64_t>(kChunk, depth_ - k));
      multiply(tiles, terms_ + k * height_, kChunk, rows_ * kTerms, chunk, sums, k == 0);
    }
    for (int64_t r = 0; r < rows_; ++r, sums += kTerms * kPanel) {
      for (int c = 0; kTerms == 3 && c < kPanel; c += kLanes) {
        store(sums + c, load(sums + c) + (load(sums + kPanel + c) + load(sums + 2 * kPanel + c)));
      }
      if (width >= kPanel) {
        store_row(out(r), sums);
        continue;
      }
      float padded[kPanel];
      store_row(padded, sums);
      std::copy_n(padded, width, out(r));
    }
  }

  // The same for a panel in 16 bits, [depth, kPanel].
  template <class RowAt>
  void times_plain_panel(const BFloat16* panel, int64_t width, RowAt out) const {
    auto fill = [&](PairedChunk& chunk, int64_t k, int levels) {
      const Prefetch next{reinterpret_cast<const char*>(panel + (k + levels) * kPanel), kPanel * sizeof(BFloat16)};
      chunk.set(levels, [&](int level) { return panel + (k + level) * kPanel; }, next);
    };
    times_panel(fill, width, out);
  }

 private:
  CE_INLINE void split_step(const X* from, int64_t r, int64_t k) {
    BFloat16* to = terms_ + (k / kChunk * height_ + r * kTerms) * kChunk + k % kChunk;
    if constexpr (kTerms == 1) {
      std::copy_n(from, kDepth, to);
    } else {
      for (int i = 0; i < kDepth; i += kLanes) {
        Vec rest = load(from + i);
        for (int term = 0; term < kTerms; ++term) {
          const ShortVec bits = take_term(rest);
          std::memcpy(static_cast<void*>(to + term * kChunk + i), &bits, sizeof bits);
        }
      }
    }
  }

  int64_t rows_ = 0, depth_ = 0, height_ = 0;
  BFloat16* terms_ = nullptr;
};

}  // namespace ce::amx
