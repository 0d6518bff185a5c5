// packed_linear, int8_linear and packed_embedding. See linear.py and int8.py for their meaning.
#include <optional>

#include "amx/linear.h"
#include "threads.h"
#include "twelve_bit.h"

namespace ce {
namespace {

// A block of rows, in strips, should leave most of a core's L2 cache to the weights that stream past it.
constexpr int64_t kRowBlockBytes = 192 << 10;
constexpr int64_t kLeadBytes = kLanes == 16 ? 1536 : 640;  // how far ahead of itself each stream prefetches
constexpr int kStreamRows = kTileRows / kStreams / kPairsInPanel;

template <class W>
struct Matmul {
  const float* x;
  int64_t x_stride;
  const W* weights;
  int64_t depth;
  float* out;
  int64_t columns;
  const float* scales = nullptr;  // for each column

  const W* panel(int64_t p) const { return weights + p * depth * kPanel; }
  SpinThreadPool::Span bytes() const {
    return {reinterpret_cast<const char*>(weights), int64_t(ceil_div(columns, kPanel) * depth * kPanel * sizeof(W))};
  }

  // Blocks of rows are whole multiples of kUnitRows, and at most `block_units()` of them.
  static constexpr int kUnitRows = kTileRows;
  int64_t block_units() const { return std::max<int64_t>(kRowBlockBytes / (depth * 4 * kTileRows), 8); }

  // Rows [row, row + rows), in tiles of nearly equal height.
  struct Rows {
    int64_t row, rows, tiles, row_floats;
    float* strips;
    int64_t start(int64_t t) const { return t * rows / tiles; }
    int height(int64_t t) const { return start(t + 1) - start(t); }
    float* of(int64_t t) const { return strips + start(t) * row_floats; }
  };

  // The first tile stays `spare` rows below the full height.
  Rows copy(int64_t row, int64_t rows, int spare = 0) const {
    const int64_t row_floats = strip_floats(1, depth), tiles = ceil_div(rows + spare, kTileRows);
    const Rows block{row, rows, tiles, row_floats, scratch<struct Strips>(rows * row_floats)};
    for (int64_t t = 0; t < block.tiles; ++t) {
      copy_to_strips(block.of(t), block.height(t), depth, [&](int r) { return x + (row + block.start(t) + r) * x_stride; });
    }
    return block;
  }

  void write_tile(const float* strips, int64_t row, int rows, int64_t p, const W* values, Prefetch ahead) const {
    float* to = out + row * columns + p * kPanel;
    const int64_t width = columns - p * kPanel;
    if (width >= kPanel) return panel_matmul(strips, rows, values, depth, to, columns, ahead);
    float padded[kTileRows * kPanel];
    panel_matmul(strips, rows, values, depth, padded, kPanel, ahead);
    for (int r = 0; r < rows; ++r) std::memcpy(to + r * columns, padded + r * kPanel, width * sizeof(float));
  }

  bool has_few(const Rows& block) const { return block.rows <= kFewRows && depth % kStrip == 0; }

  // By up to kStreams whole panels from `p` on, whose bytes begin at `start`. See few_rows.h.
  // `with_chunk(i, k, levels, use)` calls `use` with a reader for those levels of the i-th panel.
  template <class WithChunk>
  void run_few(const Rows& block, int64_t p, int panels, const char* start, int64_t level_bytes,
               WithChunk with_chunk) const {
    PanelSums sums[kStreams];
    for (int i = 0; i < panels; ++i) {
      for (int64_t t = 0; t < block.tiles; ++t) std::fill_n(sums[i].of_tile[t], kPairsInPanel * block.height(t) * 2, Vec{});
    }
    const int64_t panel_bytes = depth * level_bytes, step = ceil_div(kGroup * level_bytes, panels * block.tiles);
    for (int64_t k = 0; k < depth; k += kChunkLevels) {
      const int levels = std::min<int64_t>(kChunkLevels, depth - k);
      const int64_t next = k + levels < depth ? (k + levels) * level_bytes : panels * panel_bytes;
      StreamPrefetch ahead{start + next, panel_bytes, step};
      for (int i = 0; i < panels; ++i) {
        with_chunk(i, k, levels, [&](auto chunk) {
          for (int64_t t = 0; t < block.tiles; ++t) {
            const int rows = block.height(t);
            multiply_chunk(block.of(t) + k * rows, rows, chunk, levels, sums[i].of_tile[t], ahead);
          }
        });
      }
    }
    for (int i = 0; i < panels; ++i) {
      for (int64_t t = 0; t < block.tiles; ++t) {
        const Vec* sum = sums[i].of_tile[t];
        float* to = out + (block.row + block.start(t)) * columns + (p + i) * kPanel;
        for (int column = 0; column < kPanel; column += kPair) {
          for (int r = 0; r < block.height(t); ++r, sum += 2) store_pair<W>(to + r * columns + column, sum[0], sum[1]);
        }
      }
    }
  }

  // By the panels [first, last), which are at most kStreams.
  void run(const Rows& block, int64_t first, int64_t last) const {
    const int64_t whole = std::min(last, columns / kPanel);
    int64_t p = first;
    if constexpr (kStreams > 1) {
      for (; block.rows <= kStreamRows && p + kStreams <= whole; p += kStreams) {
        with_rows<kStreamRows>(block.rows, [&](auto height) {
          tile<W, height, kStreams * kPairsInPanel>(block.strips, panel(p), depth, out + block.row * columns + p * kPanel,
                                                    columns, {reinterpret_cast<const char*>(panel(p)) + kLeadBytes, kPanel * sizeof(W)});
        });
      }
    }
    if (has_few(block) && p < whole) {
      auto with_chunk = [&](int i, int64_t k, int, auto use) { use(PlainChunk<W>{panel(p + i) + k * kPanel}); };
      run_few(block, p, whole - p, reinterpret_cast<const char*>(panel(p)), kPanel * sizeof(W), with_chunk);
      p = whole;
    }
    // The tiles divide the prefetching of the next panel, so that memory and arithmetic overlap.
    const int64_t step = ceil_div(kPanel * sizeof(W), block.tiles);
    for (; p < last; ++p) {
      for (int64_t t = 0; t < block.tiles; ++t) {
        const Prefetch next{reinterpret_cast<const char*>(panel(p + 1)) + t * step * depth, step};
        write_tile(block.of(t), block.row + block.start(t), block.height(t), p, panel(p), next);
      }
    }
    for (int64_t r = 0; scales && r < block.rows; ++r) scale(out + (block.row + r) * columns, first * kPanel, last * kPanel);
  }

  void scale(float* to, int64_t c, int64_t end) const {
    for (end = std::min(end, columns); c + kLanes <= end; c += kLanes) store(to + c, load(to + c) * load(scales + c));
    for (; c < end; ++c) to[c] *= scales[c];
  }
};

// A panel's first tile decodes it in registers, beside its FMAs, and keeps the result for any further tiles.
// Decoding needs registers, so those tiles are shorter.
struct TwelveBitMatmul : Matmul<BFloat16> {
  static constexpr int kFewStreamRows = std::max(kStreamRows - 1, 1);
  static constexpr int kSpareRows = kLanes == 16;  // AVX2's tiles would become too short to hide the FMA's latency
  static constexpr int64_t kLevelBytes = kGroupBytes / kGroup;
  TwelveBitMatrix matrix;

  SpinThreadPool::Span bytes() const { return {matrix.codes, matrix.panels * matrix.panel_bytes()}; }
  Rows copy(int64_t row, int64_t rows) const { return Matmul::copy(row, rows, kSpareRows); }

  void run(const Rows& block, int64_t first, int64_t last) const {
    const int64_t whole = std::min(last, columns / kPanel);
    int64_t p = first;
    auto to = [&] { return out + block.row * columns + p * kPanel; };
    auto ahead = [&](int64_t lead) { return Prefetch{matrix.panel(p) + lead, kLevelBytes}; };
    if constexpr (kStreams > 1) {
      for (; block.rows <= kFewStreamRows && p + kStreams <= whole; p += kStreams) {
        with_rows<kFewStreamRows>(block.rows, [&](auto height) {
          twelve_bit_tile<height, kStreams * kPairsInPanel>(block.strips, matrix, p, 0, to(), columns, ahead(kLeadBytes));
        });
      }
    }
    if (has_few(block) && p < whole) {
      const Escape* escapes[kStreams];
      for (int i = 0; p + i < whole; ++i) escapes[i] = matrix.escapes + matrix.starts[p + i];
      auto with_chunk = [&](int i, int64_t k, int levels, auto use) {
        if (block.tiles == 1 && matrix.level_of(p + i, escapes[i]) >= k + levels) {
          return use(TwelveBitChunk{matrix.panel(p + i) + k * kLevelBytes, matrix.offsets + (p + i) * kPanel});
        }
        alignas(64) uint16_t values[kChunkLevels * kPanel];
        matrix.expand(p + i, k, k + levels, escapes[i], values);
        use(PlainChunk<BFloat16>{reinterpret_cast<BFloat16*>(values)});
      };
      run_few(block, p, whole - p, matrix.panel(p), kLevelBytes, with_chunk);
      p = whole;
    }
    auto* expanded = reinterpret_cast<uint16_t*>(scratch<struct Expanded>(depth * kPanel / 2));
    const int64_t step = ceil_div(kLevelBytes, block.tiles);
    for (; p < last; ++p) {
      if (p < whole) {
        with_rows<kTileRows - kSpareRows>(block.height(0), [&](auto height) {
          const int64_t own = ceil_div(step, kPairsInPanel);
          for (int pair = 0; pair < kPairsInPanel; ++pair) {
            const Prefetch next{matrix.panel(p + 1) + pair * own * depth, own};
            twelve_bit_tile<height, 1, true>(block.strips, matrix, p, pair * kPair, to() + pair * kPair, columns, next,
                                             expanded);
          }
        });
      } else {
        const Escape* escape = matrix.escapes + matrix.starts[p];
        matrix.expand(p, 0, depth, escape, expanded);
      }
      for (int64_t t = p < whole; t < block.tiles; ++t) {
        const Prefetch next{matrix.panel(p + 1) + t * step * depth, step};
        write_tile(block.of(t), block.row + block.start(t), block.height(t), p, reinterpret_cast<BFloat16*>(expanded), next);
      }
    }
  }
};

// Rows of X times bfloat16 weights, in 16 bits or in 12. AMX takes every number of rows, since it sums in another order
// than the vector tiles, and a row's result must not depend on its batch.
template <class X>
struct AmxMatmul {
  const X* x;
  int64_t x_stride;
  const BFloat16* weights;        // null if there is a `matrix`
  const TwelveBitMatrix* matrix;  // null if there are `weights`
  int64_t depth;
  float* out;
  int64_t columns;

  SpinThreadPool::Span bytes() const {
    if (matrix) return {matrix->codes, matrix->panels * matrix->panel_bytes()};
    return {reinterpret_cast<const char*>(weights), ceil_div(columns, kPanel) * depth * kPanel * 2};
  }

  static constexpr int kUnitRows = 2 * amx::kRows;
  int64_t block_units() const {
    constexpr int64_t kHalfOfL2Bytes = 1 << 20;
    return std::clamp<int64_t>(kHalfOfL2Bytes / (depth * 2 * amx::kTermsOf<X> * kUnitRows), 3, 16);
  }

  struct Rows {
    int64_t row;
    amx::SplitRows<X> split;
  };

  Rows copy(int64_t row, int64_t rows) const {
    return {row, {rows, depth, [&](int64_t r) { return x + (row + r) * x_stride; }}};
  }

  void run(const Rows& block, int64_t first, int64_t last) const {
    for (int64_t p = first; p < last; ++p) {
      auto out_row = [&](int64_t r) { return out + (block.row + r) * columns + p * kPanel; };
      if (!matrix) {
        block.split.times_plain_panel(weights + p * depth * kPanel, columns - p * kPanel, out_row);
        continue;
      }
      const Escape* escape = matrix->escapes + matrix->starts[p];
      auto fill = [&](amx::PairedChunk& chunk, int64_t k, int levels) {
        constexpr int kLevelBytes = TwelveBitChunk::kLevelBytes;
        alignas(64) uint16_t values[amx::kChunk * kPanel];
        matrix->expand(p, k, k + levels, escape, values);
        auto level_at = [&](int level) { return reinterpret_cast<const BFloat16*>(values) + level * kPanel; };
        chunk.set(levels, level_at, {matrix->panel(p) + (k + levels) * kLevelBytes, kLevelBytes});
      };
      block.split.times_panel(fill, columns - p * kPanel, out_row);
    }
  }
};

template <class M>
void multiply(const M& matmul, int64_t rows) {
  const int64_t panels = ceil_div(matmul.columns, kPanel), units = ceil_div(rows, M::kUnitRows);
  const int64_t blocks = ceil_div(units, matmul.block_units());
  const int64_t group = rows <= kFewRows ? kStreams : 1, groups = ceil_div(panels, group);
  auto first_row = [&](int64_t block) { return std::min(block * units / blocks * M::kUnitRows, rows); };
  if (auto* pool = SpinThreadPool::current) pool->will_read(matmul.bytes().start, matmul.bytes().bytes);
  run_parallel(blocks * groups, rows * matmul.depth * matmul.columns > 1 << 15, [&](auto next) {
    typename M::Rows copied{-1};
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t block = task / groups, p = task % groups * group;
      if (copied.row != first_row(block)) copied = matmul.copy(first_row(block), first_row(block + 1) - first_row(block));
      matmul.run(copied, p, std::min(p + group, panels));
    }
  });
}

void multiply_on_amx(Tensor& x, const BFloat16* weights, const TwelveBitMatrix* matrix, const Tensor& out) {
  auto run = [&]<class X>(const X* rows) {
    multiply(AmxMatmul<X>{rows, x.stride(0), weights, matrix, x.size(1), out.floats(), out.size(1)}, x.size(0));
  };
  if (x.dtype() == aoti_torch_dtype_bfloat16()) return run(static_cast<const BFloat16*>(x.raw()));
  x.make_floats();
  run(x.floats());
}

template <class W>
void multiply_plain(Tensor& x, const W* weights, const float* scales, const Tensor& out) {
  if constexpr (amx::kIsOn && std::is_same_v<W, BFloat16>) {
    multiply_on_amx(x, weights, nullptr, out);
  } else {
#ifdef CE_PAIRED
    if (std::is_same_v<W, BFloat16> && x.dtype() == aoti_torch_dtype_bfloat16() && x.size(1) % 2 == 0) {
      x.make_dense();
      const int64_t depth = x.size(1) / 2;
      const auto* rows = static_cast<const float*>(x.raw());
      const auto* pairs = reinterpret_cast<const Paired*>(weights);
      return multiply(Matmul<Paired>{rows, depth, pairs, depth, out.floats(), out.size(1)}, x.size(0));
    }
#endif
    x.make_floats();
    multiply(Matmul<W>{x.floats(), x.stride(0), weights, x.size(1), out.floats(), out.size(1), scales}, x.size(0));
  }
}

AtenTensorHandle linear(Tensor& x, const Tensor& weight, int64_t columns, const float* scales) {
  x.make_dense(1);
  require(weight.is_dense() && weight.size(1) == x.size(1) && weight.size(2) == kPanel &&
              weight.size(0) == ceil_div(columns, kPanel),
          "linear: the weight does not fit the input");
  Tensor out = Tensor::empty({x.size(0), columns});
  weight.visit_stored([&](const auto* weights) { multiply_plain(x, weights, scales, out); });
  return out.release();
}

bool is_twelve_bit(const Tensor& weight) { return weight.dtype() == aoti_torch_dtype_uint8(); }

AtenTensorHandle twelve_bit_linear(Tensor& x, const TwelveBitMatrix& matrix, int64_t columns) {
  require(matrix.depth == x.size(1) && matrix.panels == ceil_div(columns, kPanel), "linear: the weight does not fit the input");
  x.make_dense(1);
  Tensor out = Tensor::empty({x.size(0), columns});
  if (amx::kIsOn) {
    multiply_on_amx(x, nullptr, &matrix, out);
  } else {
    x.make_floats();
    multiply(TwelveBitMatmul{{x.floats(), x.stride(0), nullptr, x.size(1), out.floats(), columns}, matrix}, x.size(0));
  }
  return out.release();
}

}  // namespace

AtenTensorHandle packed_linear(Tensor x, Tensor weight, int64_t out_features) {
  if (kIsBuiltFor<BFloat16> && is_twelve_bit(weight)) return twelve_bit_linear(x, TwelveBitMatrix(weight.raw()), out_features);
  return linear(x, weight, out_features, nullptr);
}

AtenTensorHandle int8_linear(Tensor x, Tensor weight, Tensor scales) {
  scales.make_dense();
  return linear(x, weight, scales.size(0), scales.floats());
}

AtenTensorHandle packed_embedding(Tensor ids, Tensor weight, int64_t num_embeddings) {
  ids.make_dense();
  const auto matrix = is_twelve_bit(weight) ? std::optional(TwelveBitMatrix(weight.raw())) : std::nullopt;
  const int64_t count = ids.size(0), width = matrix ? matrix->depth : weight.size(1), *id = ids.longs();
  require(weight.is_dense() && (matrix ? matrix->panels : weight.size(0)) == ceil_div(num_embeddings, kPanel),
          "packed_embedding: wrong weight");
  require(std::all_of(id, id + count, [&](int64_t i) { return 0 <= i && i < num_embeddings; }),
          "packed_embedding: index out of range");
  Tensor out = Tensor::empty({count, width});
  float* rows = out.floats();
  if (matrix) {
    for_each_task(count, count > 4, [&](int64_t t) { matrix->read_row(id[t], rows + t * width); });
    return out.release();
  }
  weight.visit([&](auto* weights) {
    for_each_task(count, count > 4, [&](int64_t t) {
      const auto* column = weights + id[t] / kPanel * width * kPanel + id[t] % kPanel;
      for (int64_t k = 0; k < width; ++k) rows[t * width + k] = column[k * kPanel];
    });
  });
  return out.release();
}

}  // namespace ce
