// quantized_linear, quantized_expert_linear and quantized_embedding. See quantized.py for their meaning.
#include <numeric>
#include <optional>
#include <tuple>

#include "amx/integer.h"
#include "integer_tile.h"
#include "threads.h"

namespace ce {
namespace {

constexpr int kFloatSteps = 4;              // a chunk of a panel in float32 is four times as large as in bytes
constexpr int64_t kBlockBytes = 256 << 10;  // of a block of activations, which should stay in the L2 cache
constexpr int kMostRows = 144;

// Rows of the activations that meet the same matrix.
struct Block {
  int64_t expert, first, rows;
};

// sums[Rows, kPanel] += x[Rows, depth] * weights[depth, kPanel]
template <int Rows>
__attribute__((noinline)) void float_tile(const float* x, const float* weights, int depth, float* sums,
                                          PanelPrefetch& ahead) {
  constexpr int Vecs = Rows * kPairsInPanel <= kTileRows ? kVecs : 2;
  for (int first = 0; first < kPanel; first += Vecs * kLanes) {
    Vec own[Rows][Vecs];
    CE_UNROLL
    for (int i = 0; i < Rows * Vecs; ++i)
      own[i / Vecs][i % Vecs] = load(sums + i / Vecs * kPanel + first + i % Vecs * kLanes);
    for (int step = 0; step < depth; step += kStep) {
      ahead.keep_up(Rows * Vecs);
      _Pragma("GCC unroll 2")
      for (int k = step; k < step + kStep; ++k) {
        CE_UNROLL
        for (int i = 0; i < Rows * Vecs; ++i) {
          own[i / Vecs][i % Vecs] +=
              x[i / Vecs * kFloatSteps * kStep + k] * load(weights + k * kPanel + first + i % Vecs * kLanes);
        }
      }
    }
    CE_UNROLL
    for (int i = 0; i < Rows * Vecs; ++i)
      store(sums + i / Vecs * kPanel + first + i % Vecs * kLanes, own[i / Vecs][i % Vecs]);
  }
}

// One panel times one block, whose activations are [chunks, rows, steps of a chunk].
struct PanelMatmul {
  const Header& header;
  const Segment& segment;
  const char* panel;
  int rows;
  float* sums;

  // Plain floats are in the panels of matmul.h.
  void in_strips(const float* strips) const {
    auto run = [&]<class W>(const W* weights) {
      for (int r = 0; r < rows; r += kTileRows) {
        const Prefetch next{panel + segment.panel_bytes, r ? 0 : kPanel * int64_t{sizeof(W)}};
        const int height = std::min(rows - r, kTileRows);
        panel_matmul(strips + r * segment.depth, height, weights, segment.depth, sums + r * kPanel, kPanel, next);
      }
    };
    if (segment.dtype == kFloat16) return run(reinterpret_cast<const Half*>(panel));
    if (segment.dtype == kBFloat16) return run(reinterpret_cast<const BFloat16*>(panel));
    run(reinterpret_cast<const float*>(panel));
  }

  // The sums of `float_tile` for a few rows, without the weights' trip through memory.
  template <int Rows>
  __attribute__((noinline)) void decoding_tile(const float* x, int64_t k, int steps, PanelPrefetch& shared) const {
    constexpr int Vecs = std::min(kVecs, 8 / Rows);
    Affine affine;
    affine.read(segment, panel, k, steps);
    PanelPrefetch ahead = shared;
    for (int first = 0; first < kVecs; first += Vecs) {
      float* kept = sums + first * kLanes;
      Vec totals[Rows][Vecs];
      CE_UNROLL
      for (int i = 0; i < Rows * Vecs; ++i) totals[i / Vecs][i % Vecs] = load(kept + i / Vecs * kPanel + i % Vecs * kLanes);
      for_each_weight<Vecs>(header, segment, panel, k, steps, affine, first, [&](int i, int v, Vec weight) CE_INLINED {
        if (v == 0 && i % kStep == 0) ahead.keep_up(Rows * Vecs);
        CE_UNROLL
        for (int r = 0; r < Rows; ++r) totals[r][v] += x[r * kFloatSteps * kStep + i] * weight;
      });
      CE_UNROLL
      for (int i = 0; i < Rows * Vecs; ++i) store(kept + i / Vecs * kPanel + i % Vecs * kLanes, totals[i / Vecs][i % Vecs]);
    }
    shared = ahead;
  }

  void in_floats(const float* x) const {
    alignas(64) float weights[kFloatSteps * kStep * kPanel];
    PanelPrefetch next(segment, panel, rows);
    for (int64_t k = 0; k < segment.depth; k += kFloatSteps * kStep, x += rows * kFloatSteps * kStep) {
      const int steps = std::min<int64_t>(kFloatSteps, (segment.depth - k) / kStep);
      if (rows <= 4) {
        with_rows<4>(rows, [&](auto height) {
          if constexpr (height != 3) decoding_tile<height>(x, k, steps, next);  // three rows are padded to four
        });
        continue;
      }
      dequantize(header, segment, panel, k, steps, weights);
      for (int r = 0; r < rows; r += kTileRows) {
        with_rows(std::min(rows - r, kTileRows), [&](auto height) {
          float_tile<height>(x + r * kFloatSteps * kStep, weights, steps * kStep, sums + r * kPanel, next);
        });
      }
    }
  }

  template <int Bits, bool Table, int Width, int Group, bool Offsets>
  void in_integers(const Int8Step* x) const {
    BitVec table = {};
    for (int i = 0; Table && i < kLanes / 4; ++i)
      std::memcpy(reinterpret_cast<char*>(&table) + 16 * i, header.at(segment.levels + 64), 16);
    Affine affine;
    alignas(64) BitVec bytes[kChunkSteps][8][kVecs];
    ChunkCodes chunk;
    PanelPrefetch next(segment, panel, rows);
    std::optional<amx::Tiles> tiles;
    if (amx::kIsOn && rows >= amx::kRows) tiles.emplace(Group);
    for (int64_t k = 0; k < segment.depth; k += kChunkSteps * kStep, x += rows * kChunkSteps) {
      const int steps = std::min<int64_t>(kChunkSteps, (segment.depth - k) / kStep);
      affine.read_chunk<Group, Offsets>(segment, panel, k, steps);
      const char* codes = chunk.at(header, segment, panel, k, steps);
      if (rows == 1) {
        integer_tile<Bits, Table, Width, Group, 1, Offsets>(x, codes, steps, affine, table, sums, next);
      } else if (rows <= kIntegerRows) {  // one tile unpacks in its registers. The number of rows is even
        with_rows<kIntegerRows / 2>(rows / 2, [&](auto pairs) {
          integer_tile<Bits, Table, Width, Group, 2 * pairs, Offsets>(x, codes, steps, affine, table, sums, next);
        });
      } else {
        // Several tiles share the unpacking.
        for (int s = 0; Bits < 8 && s < steps; ++s) {
          for (int v = 0; v < kVecs; ++v) {
            CE_UNROLL
            for (int quad = 0; quad < 8; ++quad) {
              const BitVec levels = load_quad<Bits>(codes + s * Bits * kQuadBytes, quad, v);
              bytes[s][quad][v] = Table ? byte_levels(table, levels) : levels;
            }
          }
        }
        const char* levels = Bits < 8 ? reinterpret_cast<char*>(bytes) : codes;
        int r = 0;
        if constexpr (amx::kIsOn) {
          for (; r + amx::kRows <= rows; r += amx::kRows) {
            amx::integer_tile<Group, Offsets>(*tiles, x + r * kChunkSteps, levels, steps, affine, sums + r * kPanel, next);
          }
        }
        for (; r < rows; r += kIntegerRows) {
          with_rows<kIntegerRows / 2>(std::min(rows - r, kIntegerRows) / 2, [&](auto pairs) {
            integer_tile<8, false, Width, Group, 2 * pairs, Offsets>(x + r * kChunkSteps, levels, steps, affine, table,
                                                                     sums + r * kPanel, next);
          });
        }
      }
    }
  }

  template <int Group, bool Offsets>
  void in_integers(const Int8Step* x) const {
    if (!segment.levels) {
      return with_bits(segment.bits,
                       [&](auto bits) { in_integers<bits, false, width_class(bits), Group, Offsets>(x); });
    }
    if (segment.largest < 32) return in_integers<4, true, width_class(5), Group, Offsets>(x);
    if constexpr (Group == 16 && !Offsets) {  // as quant/rounding.py makes them
      if (segment.largest < 64) return in_integers<4, true, width_class(6), Group, Offsets>(x);
    }
    in_integers<4, true, 8, Group, Offsets>(x);
  }

  void in_integers(const Int8Step* x) const {
    if (segment.offset.dtype) return segment.group == kStep ? in_integers<kStep, true>(x) : in_integers<16, true>(x);
    segment.group == kStep ? in_integers<kStep, false>(x) : in_integers<16, false>(x);
  }
};

// Calls `put(step, 32 floats)` along a row, in the segment's order and with its padding.
template <class Put>
void for_each_step(const Header& header, const Segment& segment, const float* x, Put put) {
  const auto* order = reinterpret_cast<const int32_t*>(header.at(segment.order));
  for (int64_t k = 0; k < segment.depth; k += kStep) {
    if (x && !segment.order && k + kStep <= header.in_features) {
      put(k / kStep, x + k);
      continue;
    }
    float gathered[kStep];
    for (int i = 0; i < kStep; ++i) {
      const int64_t feature = segment.order ? order[k + i] : k + i;
      gathered[i] = x && 0 <= feature && feature < header.in_features ? x[feature] : 0;
    }
    put(k / kStep, gathered);
  }
}

enum class Form { kInt8, kFloats, kStrips };

Form form_for(const Segment& segment, bool int8) {
  if (int8 && segment.largest >= 0) return Form::kInt8;
  return segment.bits || segment.scale.dtype || segment.dtype > kBFloat16 ? Form::kFloats : Form::kStrips;
}

// The activations of a block as a segment's tiles read them, kept for as long as a thread's next tasks need the same.
struct Activations {
  const Block* block = nullptr;
  int64_t order = 0, group = 0, zero = 0;
  Form form = Form::kFloats;
  int rows = 0;
  float* data = nullptr;

  template <class Input>
  void prepare(const Header& header, const Segment& segment, const Block& wanted, Form as, Input input) {
    const auto needed = std::tuple(&wanted, segment.order, segment.group, segment.offset.dtype ? 0 : segment.zero, as);
    if (std::tie(block, order, group, zero, form) == needed) return;
    std::tie(block, order, group, zero, form) = needed;
    const bool int8 = form == Form::kInt8;
    const bool is_paired = int8 ? wanted.rows > 1 : form == Form::kFloats && wanted.rows == 3;
    rows = is_paired ? wanted.rows + wanted.rows % 2 : wanted.rows;
    const int64_t steps = ceil_div(segment.depth, kChunkSteps * kStep) * kChunkSteps;
    data = scratch<Activations>(rows * steps * (int8 ? sizeof(Int8Step) / sizeof(float) : kStep));
    for (int r = 0; r < rows; ++r) {
      const float* row = r < wanted.rows ? input(wanted.first + r) : nullptr;
      for_each_step(header, segment, row, [&](int64_t s, const float* x) {
        if (int8) {
          const int64_t at = (s / kChunkSteps * rows + r) * kChunkSteps + s % kChunkSteps;
          reinterpret_cast<Int8Step*>(data)[at].set(x, group, zero);
        } else if (form == Form::kFloats) {
          std::copy_n(x, kStep, data + ((s / kFloatSteps * rows + r) * kFloatSteps + s % kFloatSteps) * kStep);
        } else {
          const int first = r / kTileRows * kTileRows, height = std::min(rows - first, kTileRows);
          float* to = data + first * segment.depth + s * kStep * height + (r - first) * kStrip;
          std::copy_n(x, kStrip, to), std::copy_n(x + kStrip, kStrip, to + height * kStrip);
        }
      });
    }
  }
};

int64_t block_rows(const Header& header, bool int8) {
  const int64_t fitting = kBlockBytes / (header.in_features * (int8 && header.of(0)->largest >= 0 ? 3 : 8) / 2);
  return std::clamp<int64_t>(fitting / 12 * 12, 48, kMostRows);
}

// `input(i)` and `output(i)` are the addresses of the rows that the blocks count.
template <class Input, class Output>
void multiply(const Header& header, const std::vector<Block>& blocks, bool int8, Input input, Output output) {
  int64_t panels = 0;  // the same for every expert
  for (int64_t s = 0; s < header.segments; ++s) panels += ceil_div(header.of(0)[s].width, kPanel);
  run_parallel(blocks.size() * panels, header.out_features * header.in_features > 1 << 14, [&](auto next) {
    Activations x;
    alignas(64) float sums[kMostRows * kPanel];
    for (int64_t task; (task = next()) >= 0;) {
      const Block& block = blocks[task / panels];
      const Segment* segment = header.of(block.expert);
      int64_t p = task % panels;
      while (p * kPanel >= segment->width) p -= ceil_div(segment++->width, kPanel);
      x.prepare(header, *segment, block, form_for(*segment, int8), input);
      std::fill_n(sums, x.rows * kPanel, 0.0f);
      const PanelMatmul matmul{header, *segment, header.at(segment->panels + p * segment->panel_bytes), x.rows, sums};
      if (const auto* steps = reinterpret_cast<const Int8Step*>(x.data); x.form == Form::kInt8) {
        matmul.in_integers(steps);
      } else {
        x.form == Form::kFloats ? matmul.in_floats(x.data) : matmul.in_strips(x.data);
      }
      const int64_t width = std::min<int64_t>(kPanel, segment->width - p * kPanel);
      for (int r = 0; r < block.rows; ++r) {
        float* to = output(block.first + r) + segment->start + p * kPanel;
        if (width < kPanel) {
          std::copy_n(sums + r * kPanel, width, to);
          continue;
        }
        CE_UNROLL
        for (int v = 0; v < kVecs; ++v) store(to + v * kLanes, load(sums + r * kPanel + v * kLanes));
      }
    }
  });
}

const Header& header_of(const Tensor& weight, int64_t in_features) {
  require(weight.dtype() == aoti_torch_dtype_uint8() && weight.is_dense() && weight.size(0) >= int64_t{sizeof(Header)},
          "expected quantized weights");
  const Header& header = *static_cast<const Header*>(weight.raw());
  require(header.in_features == in_features, "the quantized weights do not fit the input");
  return header;
}

}  // namespace

AtenTensorHandle quantized_linear(Tensor x, Tensor weight, int64_t out_features, int64_t int8) {
  x.make_dense(1);
  const Header& header = header_of(weight, x.size(1));
  require(header.out_features == out_features, "quantized_linear: the weight does not fit the output");
  Tensor out = Tensor::empty({x.size(0), out_features});
  const int64_t rows = x.size(0), tiles = ceil_div(rows, 12), count = ceil_div(rows, block_rows(header, int8));
  std::vector<Block> blocks;
  for (int64_t b = 0; b < count; ++b) {
    const int64_t first = b * tiles / count * 12;
    blocks.push_back({0, first, std::min((b + 1) * tiles / count * 12, rows) - first});
  }
  if (auto* pool = SpinThreadPool::current) pool->will_read(&header, weight.size(0));
  const float* from = x.floats();
  float* to = out.floats();
  multiply(
      header, blocks, int8, [&](int64_t r) { return from + r * x.stride(0); },
      [&](int64_t r) { return to + r * out_features; });
  return out.release();
}

AtenTensorHandle quantized_expert_linear(Tensor x, Tensor weight, Tensor ids, int64_t out_features, int64_t int8) {
  x.make_dense(2), ids.make_dense();
  const Header& header = header_of(weight, x.size(2));
  const int64_t choices = ids.size(1), count = ids.size(0) * choices, *id = ids.longs(),
                most = block_rows(header, int8);
  require(header.out_features == out_features && x.size(0) == ids.size(0) && (x.size(1) == 1 || x.size(1) == choices),
          "quantized_expert_linear: the arguments do not fit each other");
  require(std::all_of(id, id + count, [&](int64_t e) { return 0 <= e && e < header.experts; }),
          "quantized_expert_linear: expert out of range");
  std::vector<int64_t> pairs(count);
  std::iota(pairs.begin(), pairs.end(), 0);
  std::stable_sort(pairs.begin(), pairs.end(), [&](int64_t a, int64_t b) { return id[a] < id[b]; });
  std::vector<Block> blocks;
  for (int64_t i = 0; i < count; ++i) {
    if (blocks.empty() || blocks.back().expert != id[pairs[i]] || blocks.back().rows == most)
      blocks.push_back({id[pairs[i]], i, 0});
    ++blocks.back().rows;
  }
  Tensor out = Tensor::empty({ids.size(0), choices, out_features});
  const float* from = x.floats();
  float* to = out.floats();
  const int64_t choice_stride = x.size(1) == 1 ? 0 : x.stride(1);
  multiply(
      header, blocks, int8,
      [&](int64_t i) { return from + pairs[i] / choices * x.stride(0) + pairs[i] % choices * choice_stride; },
      [&](int64_t i) { return to + pairs[i] * out_features; });
  return out.release();
}

AtenTensorHandle quantized_embedding(Tensor ids, Tensor weight, int64_t in_features) {
  ids.make_dense();
  const Header& header = header_of(weight, in_features);
  const Segment& segment = *header.of(0);
  const int64_t count = ids.size(0), *id = ids.longs();
  require(std::all_of(id, id + count, [&](int64_t i) { return 0 <= i && i < segment.width; }),
          "quantized_embedding: index out of range");
  Tensor out = Tensor::empty({count, in_features});
  float* rows = out.floats();
  const auto* order = reinterpret_cast<const int32_t*>(header.at(segment.order));
  for_each_task(count, count > 4, [&](int64_t t) {
    alignas(64) float weights[kFloatSteps * kStep * kPanel];
    const char* panel = header.at(segment.panels + id[t] / kPanel * segment.panel_bytes);
    const int column = id[t] % kPanel;
    for (int64_t k = 0; k < segment.depth; k += kFloatSteps * kStep) {
      const int steps = std::min<int64_t>(kFloatSteps, (segment.depth - k) / kStep);
      dequantize(header, segment, panel, k, steps, weights);
      for (int i = 0; i < steps * kStep; ++i) {
        const int64_t feature = segment.order ? order[k + i] : k + i;
        if (0 <= feature && feature < in_features) rows[t * in_features + feature] = weights[i * kPanel + column];
      }
    }
  });
  return out.release();
}

}  // namespace ce
