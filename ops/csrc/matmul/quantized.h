// Reads the weights of quantization/layout.py: their scales and offsets as floats, and their codes as bytes or floats.
#pragma once

#include "matmul.h"
#include "narrow.h"

#define CE_INLINED __attribute__((always_inline))  // for a lambda

namespace ce {

constexpr int kStep = 32;               // STEP in quantization/layout.py
constexpr int kVecs = kPanel / kLanes;  // across a panel
constexpr int kQuadBytes = 4 * kPanel;

enum Dtype : int64_t { kNone, kFloat32, kFloat16, kBFloat16, kInt8, kUInt8, kE4M3, kE8M0 };
struct E4M3 {
  uint8_t bits;
};
struct E8M0 {
  uint8_t bits;
};

struct Plane {
  int64_t dtype, span, offset;
};

struct Segment {
  int64_t start, width, depth, dtype, bits, zero, zero_points, largest, group, levels, order, panels, panel_bytes,
      codes;
  Narrowing narrowing;
  Plane scale, super_scale, offset, super_offset;
};

struct Header {
  int64_t experts, segments, out_features, in_features;
  const Segment* of(int64_t expert) const { return reinterpret_cast<const Segment*>(this + 1) + expert * segments; }
  const char* at(int64_t offset) const { return reinterpret_cast<const char*>(this) + offset; }
};

CE_INLINE IntVec widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_cvtepu8_epi32(load_as<__m128i>(from));
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#elif defined(CE_NEON)
  const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(load_as<uint32_t>(from)));
  return (IntVec)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
#else
  typedef uint8_t ByteVec __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load_as<ByteVec>(from), IntVec);
#endif
}
CE_INLINE Vec as_floats(IntVec v) { return __builtin_convertvector(v, Vec); }
CE_INLINE Vec load(const uint8_t* from) { return as_floats(widen_bytes(from)); }
CE_INLINE Vec load(const E8M0* from) { return (Vec)(widen_bytes(from) << 23); }
CE_INLINE Vec load(const E4M3* from) {
  // Subnormals are converted from integers, since arithmetic on subnormal floats is slow on some CPUs.
  const IntVec bits = widen_bytes(from), size = bits & 0x7f;
  const Vec magnitude = size < 8 ? as_floats(size) * 0x1p-9f : (Vec)((size << 20) + (120 << 23));
  return (Vec)((BitVec)magnitude | (BitVec)(bits & 0x80) << 24 | (BitVec)(size == 0x7f));
}

template <class F>
CE_INLINE void visit_dtype(int64_t dtype, const char* data, F&& f) {
  switch (dtype) {
    case kFloat32: return f(reinterpret_cast<const float*>(data));
    case kFloat16: return f(reinterpret_cast<const Half*>(data));
    case kBFloat16: return f(reinterpret_cast<const BFloat16*>(data));
    case kInt8: return f(reinterpret_cast<const int8_t*>(data));
    case kUInt8: return f(reinterpret_cast<const uint8_t*>(data));
    case kE4M3: return f(reinterpret_cast<const E4M3*>(data));
    case kE8M0: return f(reinterpret_cast<const E8M0*>(data));
  }
}

// Pulls in the next panel, in kStreams parts, at the pace at which this one is multiplied. So memory and arithmetic
// overlap, however many tiles share the panel.
struct PanelPrefetch {
  StreamPrefetch streams;  // its step is in 256ths of a byte, for one vector of one row's sums over one step
  int64_t due = 0;         // in the same unit

  PanelPrefetch(const Segment& segment, const char* panel, int rows) {
    const int64_t part_bytes = segment.panel_bytes / kStreams;
    streams = {panel + segment.panel_bytes, part_bytes, ceil_div(part_bytes * 256, segment.depth / kStep * rows * kVecs)};
  }

  // Call it before so many vectors of sums each advance by a step.
  CE_INLINE void keep_up(int vectors) {
    for (due += vectors * streams.step; due > 0; due -= 64 * 256) streams.advance(64);
  }
};

constexpr int kChunkSteps = 8;  // a panel is decoded so many steps at a time, which stay in the L1 cache

// The integer codes of up to a chunk's steps, from depth `k` on: in the panel, or widened here if they are narrow.
class ChunkCodes {
 public:
  CE_INLINE const char* at(const Header& header, const Segment& segment, const char* panel, int64_t k, int steps) {
    if (segment.narrowing.is_used()) return widened(header, segment, panel, k, steps);
    return panel + segment.codes + k / kStep * segment.bits * kQuadBytes;
  }

 private:
  __attribute__((noinline)) const char* widened(const Header& header, const Segment& segment, const char* panel,
                                                int64_t k, int steps) {
    constexpr int kLevelsBytes = 128;  // LEVELS_BYTES in quantization/layout.py
    const int64_t entry_codes = segment.narrowing.entry_codes;
    auto widen = entry_codes == 8 ? widen_words<8> : entry_codes == 4 ? widen_words<4> : widen_words<0>;
    widen(segment.narrowing, reinterpret_cast<const uint32_t*>(panel + segment.codes), segment.depth,
          reinterpret_cast<const uint32_t*>(header.at(segment.levels + kLevelsBytes)), k / 8, 4 * steps, words_);
    return reinterpret_cast<const char*>(words_);
  }

  alignas(64) uint32_t words_[kChunkSteps * 4 * kPanel];
};

// For each group of a chunk: weight = scale * unsigned level + offset.
struct alignas(64) Affine {
  Vec scale[2 * kChunkSteps][kVecs], offset[2 * kChunkSteps][kVecs];

  __attribute__((noinline)) void read(const Segment& segment, const char* panel, int64_t k, int steps) {
    const int groups = segment.group == kStep ? steps : 2 * steps;
    auto each = [&](const Plane& plane, auto use) {
      visit_dtype(plane.dtype, panel + plane.offset, [&](auto* from) {
        const int span = plane.span, size = segment.group;
        from += static_cast<uint32_t>(k) / span * kPanel;
        for (int g = 0, left = span - static_cast<uint32_t>(k) % span; g < groups; ++g) {
          CE_UNROLL
          for (int v = 0; v < kVecs; ++v) use(scale[g][v], offset[g][v], load(from + v * kLanes));
          if (!(left -= size)) from += kPanel, left = span;
        }
      });
    };
    const float zero = -segment.zero;
    if (!segment.scale.dtype) {
      std::fill_n(scale[0], groups * kVecs, splat(1)), std::fill_n(offset[0], groups * kVecs, splat(zero));
    }
    each(segment.scale, [&](Vec& s, Vec& o, Vec value) { s = value, o = value * zero; });
    each(segment.super_scale, [&](Vec& s, Vec& o, Vec value) { s *= value, o = s * zero; });
    if (segment.zero_points) {
      each(segment.offset, [&](Vec& s, Vec& o, Vec value) { o = s * (zero - value); });
    } else if (segment.super_offset.dtype) {
      each(segment.offset, [&](Vec&, Vec& o, Vec value) { o = value; });
      each(segment.super_offset, [&](Vec& s, Vec& o, Vec value) { o = o * value + s * zero; });
    } else {
      each(segment.offset, [&](Vec&, Vec& o, Vec value) { o += value; });
    }
  }

  // The same from a chunk's start, in one pass where each group has its own factors and the chunk shares their
  // multipliers. Without Offsets, `offset` may be left unwritten.
  template <int Group, bool Offsets>
  __attribute__((noinline)) void read_chunk(const Segment& segment, const char* panel, int64_t k, int steps) {
    auto fits = [](const Plane& plane, const Plane& super) {
      return plane.span == Group && super.span % (kChunkSteps * kStep) == 0;
    };
    if (segment.zero_points || !fits(segment.scale, segment.super_scale) ||
        (Offsets && !fits(segment.offset, segment.super_offset))) {
      return read(segment, panel, k, steps);
    }
    auto each = [&](const Plane& plane, const Plane& super, auto use) CE_INLINED {
      Vec factors[kVecs];
      std::fill_n(factors, kVecs, splat(1));
      visit_dtype(super.dtype, panel + super.offset, [&](auto* from) CE_INLINED {
        from += static_cast<uint32_t>(k) / static_cast<uint32_t>(super.span) * kPanel;
        CE_UNROLL
        for (int v = 0; v < kVecs; ++v) factors[v] = load(from + v * kLanes);
      });
      visit_dtype(plane.dtype, panel + plane.offset, [&](auto* from) CE_INLINED {
        from += k / Group * kPanel;
        for (int g = 0; g < steps * (kStep / Group); ++g) {
          CE_UNROLL
          for (int v = 0; v < kVecs; ++v) use(g, v, load(from + g * kPanel + v * kLanes) * factors[v]);
        }
      });
    };
    each(segment.scale, segment.super_scale, [&](int g, int v, Vec value) CE_INLINED { scale[g][v] = value; });
    if constexpr (Offsets) {
      const float zero = segment.zero;
      each(segment.offset, segment.super_offset,
           [&](int g, int v, Vec value) CE_INLINED { offset[g][v] = value - zero * scale[g][v]; });
    }
  }
};

// The codes of one quad of a step, for the outputs of vector `v`.
template <int Bits>
CE_INLINE BitVec load_quad(const char* step, int quad, int v) {
  auto word = [&](int i) { return load_as<BitVec>(step + i * kQuadBytes + v * sizeof(BitVec)); };
  if constexpr (Bits == 8) return word(quad);
  const BitVec low = word(quad / 2) >> quad % 2 * 4 & 0x0f0f0f0f;
  if constexpr (Bits == 4) return low;
  constexpr int kExtra = Bits > 4 ? Bits - 4 : 1;
  const int shift = quad * kExtra % 8;
  const BitVec high = word(4 + quad * kExtra / 8);
  return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & (Bits == 5 ? 0x10101010 : 0x30303030));
}

template <class F>
CE_INLINE void with_bits(int64_t bits, F&& f) {
  switch (bits) {
    case 4: return f(std::integral_constant<int, 4>{});
    case 5: return f(std::integral_constant<int, 5>{});
    case 6: return f(std::integral_constant<int, 6>{});
    case 8: return f(std::integral_constant<int, 8>{});
  }
}

// Entry `index % 16` of a table.
CE_INLINE Vec float_level(const float* table, IntVec index) {
#if defined(CE_NEON)
  const BitVec bytes = (BitVec)(index & 15) * 0x04040404 + 0x03020100;  // the places of each entry's four
  return (Vec)vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table)), (uint8x16_t)bytes);
#elif !defined(__clang__)
  if constexpr (kLanes == 16) return __builtin_shuffle(load(table), index);
  if constexpr (kLanes == 8) return __builtin_shuffle(load(table), load(table + 8), index);
#endif
  Vec levels;
  for (int i = 0; i < kLanes; ++i) levels[i] = table[index[i] & 15];
  return levels;
}

// Calls `put(i, v, weights)` for each depth k + i of so many steps, in order, and the panel's vectors first + [0, Vecs).
template <int Vecs, class Put>
CE_INLINE void for_each_weight(const Header& header, const Segment& segment, const char* panel, int64_t k, int steps,
                               const Affine& affine, int first, Put put) {
  const int shift = segment.group == kStep ? 5 : 4;
  auto give = [&](int i, int v, Vec level) CE_INLINED {
    put(i, v, level * affine.scale[i >> shift][first + v] + affine.offset[i >> shift][first + v]);
  };
  if (!segment.bits) {
    return visit_dtype(segment.dtype, panel + segment.codes, [&](auto* from) CE_INLINED {
      for (int i = 0; i < steps * kStep; ++i) {
        CE_UNROLL
        for (int v = 0; v < Vecs; ++v) give(i, v, load(from + (k + i) * kPanel + (first + v) * kLanes));
      }
    });
  }
  ChunkCodes chunk;
  const char* first_step = chunk.at(header, segment, panel, k, steps);
  auto decode = [&](auto bits, auto level) CE_INLINED {
    for (int i = 0; i < steps * kStep; i += 4) {
      const char* step = first_step + i / kStep * bits * kQuadBytes;
      BitVec codes[Vecs];
      CE_UNROLL
      for (int v = 0; v < Vecs; ++v) codes[v] = load_quad<bits>(step, i / 4 % 8, first + v);
      CE_UNROLL
      for (int n = 0; n < 4 * Vecs; ++n) give((i & ~3) | n / Vecs, n % Vecs, level(codes[n % Vecs] >> n / Vecs * 8));
    }
  };
  if (segment.levels) {
    alignas(64) float table[16];
    std::memcpy(table, header.at(segment.levels), sizeof table);
    return decode(std::integral_constant<int, 4>{}, [&](BitVec codes) { return float_level(table, (IntVec)codes); });
  }
  with_bits(segment.bits,
            [&](auto bits) CE_INLINED { decode(bits, [](BitVec codes) { return as_floats((IntVec)(codes & 255)); }); });
}

// to[steps * kStep, kPanel] = the weights from depth `k` on.
inline void dequantize(const Header& header, const Segment& segment, const char* panel, int64_t k, int steps,
                       float* to) {
  Affine affine;
  affine.read(segment, panel, k, steps);
  for_each_weight<kVecs>(header, segment, panel, k, steps, affine, 0,
                         [&](int i, int v, Vec weights) { store(to + i * kPanel + v * kLanes, weights); });
}

}  // namespace ce
