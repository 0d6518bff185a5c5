// Tiles that multiply unsigned levels with int8 activations, by VNNI, AVX2's 16-bit products, sdot, or portably.
//
// A group's integer sum is exact, and groups are added in one order, so a row's result does not depend on its batch.
#pragma once

#include <bit>

#include "quantized.h"

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define CE_VNNI
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define CE_MADDUBS
#elif defined(CE_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define CE_SDOT
#endif

#if defined(__AVX512BW__)
#define CE_X86(name) _mm512_##name
#define CE_X86_VEC __m512i
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define CE_X86(name) _mm256_##name
#define CE_X86_VEC __m256i
#endif

namespace ce {

// One step of one row of the activations.
struct Int8Step {
  int8_t values[kStep];
  float scale;
  // For each of its one or two groups.
  int32_t starts[2];  // of the integer sums, which takes off a symmetric format's zero
  float sums[2];      // of the scaled values, for the offsets of any other
#ifdef CE_SDOT
  int32_t biases[2];  // 128 times the sum of the values, for levels that sdot sees less 128
#endif

  CE_INLINE void set(const float* x, int group, int zero) {
    // Without their signs, floats order as their bits do. Infinities and NaNs come last, and so spread to the scale.
    IntVec largest = {};
    CE_UNROLL
    for (int i = 0; i < kStep; i += kLanes) largest = max(largest, (IntVec)load(x + i) & 0x7fffffff);
    const float size = ((Vec)fold(largest, [](IntVec a, IntVec b) { return max(a, b); }))[0];
    const float inverse = 127 / std::max(size, 1e-30f);
    scale = size / 127;
    Vec low = {}, high = {};
    CE_UNROLL
    for (int i = 0; i < kStep; i += kLanes) {
      Vec scaled = load(x + i) * inverse;
      asm("" : "+m"(scaled));                    // rounded before the addition, which must not become an FMA
      const Vec shifted = scaled + 12582912.0f;  // 1.5 * 2^23 rounds it, and leaves the integer in the low bits
      (i < kStep / 2 ? low : high) += shifted - 12582912.0f;
      store_low_bytes(values + i, (IntVec)shifted);
    }
    if (group == kStep) return set_group(0, sum_of(low + high), zero);
    set_group(0, sum_of(low), zero);
    set_group(1, sum_of(high), zero);
  }

  CE_INLINE void set_group(int i, float sum, int zero) {
    const auto whole = static_cast<int32_t>(sum == sum ? sum : 0);
    starts[i] = -zero * whole;
    sums[i] = sum * scale;
#ifdef CE_SDOT
    biases[i] = 128 * whole;
#endif
  }

  static CE_INLINE void store_low_bytes(int8_t* to, IntVec v) {
#if defined(__AVX512F__)
    const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)v);  // GCC would convert lane by lane
    std::memcpy(to, &bytes, sizeof bytes);
#elif defined(__AVX2__)
    const __m256i bytes = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    std::memcpy(to, &bytes, 4), std::memcpy(to + 4, reinterpret_cast<const char*>(&bytes) + 16, 4);
#elif defined(CE_NEON)
    const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)v, vcreate_u8(0x0c080400));
    std::memcpy(to, &bytes, 4);
#else
    typedef int8_t ByteVec __attribute__((vector_size(kLanes)));
    const ByteVec bytes = __builtin_convertvector(v, ByteVec);
    std::memcpy(to, &bytes, kLanes);
#endif
  }
};

// Each byte of `codes`, which is below 16, becomes that byte of the table.
CE_INLINE BitVec byte_levels(BitVec table, BitVec codes) {
#ifdef CE_X86
  return (BitVec)CE_X86(shuffle_epi8)((CE_X86_VEC)table, (CE_X86_VEC)codes);
#elif defined(CE_NEON)
  return (BitVec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  uint8_t entries[sizeof table], bytes[sizeof codes];
  std::memcpy(entries, &table, sizeof table), std::memcpy(bytes, &codes, sizeof codes);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load_as<BitVec>(bytes);
#endif
}

// Sums of products of four unsigned bytes of up to Width bits and four signed ones, in each lane.
#ifdef CE_MADDUBS
// Products are added in 16 bits for as long as those cannot overflow. Whole bytes would at once, so they go as nibbles.
template <int Width>
struct DotProducts {
  static constexpr int kParts = Width == 8 ? 2 : 1, kQuadsIn16Bits = Width == 5 ? 4 : Width == 6 ? 2 : 8;
  CE_X86_VEC narrow[kParts];
  IntVec wide;

  CE_INLINE void add(int quad, int quads, BitVec levels, int32_t x) {
    CE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const BitVec own = kParts == 1 ? levels : levels >> 4 * part & 0x0f0f0f0f;
      const auto products = CE_X86(maddubs_epi16)((CE_X86_VEC)own, CE_X86(set1_epi32)(x));
      narrow[part] = quad % kQuadsIn16Bits ? CE_X86(add_epi16)(narrow[part], products) : products;
      asm("" : "+v"(narrow[part]));  // or the compiler reorders the sums until they no longer fit the registers
      if ((quad + 1) % kQuadsIn16Bits && quad + 1 < quads) continue;
      const IntVec widened = (IntVec)CE_X86(madd_epi16)(narrow[part], CE_X86(set1_epi16)(part ? 16 : 1));
      wide += widened;
    }
  }
};
constexpr int width_class(int width) { return width; }
constexpr bool kStartsLast = true;  // as a sum's first term, a start would hold a register that the products need
#elif defined(CE_SDOT)
// Both factors are signed. Up to seven bits a level is the same either way, and a whole byte goes less 128.
template <int Width>
struct DotProducts {
  static constexpr int kParts = 1;
  IntVec wide;

  // `x` holds four quads, of which the instruction picks one. The switch folds, since the quads are unrolled.
  CE_INLINE void add(int quad, int, BitVec levels, int8x16_t x) {
    const int8x16_t own = (int8x16_t)(Width == 8 ? levels ^ 0x80808080 : levels);
    switch (quad % 4) {
      case 0: wide = (IntVec)vdotq_laneq_s32((int32x4_t)wide, own, x, 0); break;
      case 1: wide = (IntVec)vdotq_laneq_s32((int32x4_t)wide, own, x, 1); break;
      case 2: wide = (IntVec)vdotq_laneq_s32((int32x4_t)wide, own, x, 2); break;
      default: wide = (IntVec)vdotq_laneq_s32((int32x4_t)wide, own, x, 3);
    }
  }
};
constexpr int width_class(int width) { return width < 8 ? 7 : 8; }
constexpr bool kStartsLast = false;
#else
template <int Width>
struct DotProducts {
  static constexpr int kParts = 1;
  IntVec wide;

  CE_INLINE void add(int, int, BitVec levels, int32_t x) {
#if defined(CE_VNNI) && defined(__AVX512F__)
    wide = (IntVec)_mm512_dpbusd_epi32((__m512i)wide, (__m512i)levels, _mm512_set1_epi32(x));
#elif defined(CE_VNNI)
    wide = (IntVec)_mm256_dpbusd_avx_epi32((__m256i)wide, (__m256i)levels, _mm256_set1_epi32(x));
#else
    for (int j = 0; j < 4; ++j)
      wide += (IntVec)(levels >> 8 * j & 255) * static_cast<int32_t>(static_cast<int8_t>(x >> 8 * j));
#endif
  }
};
constexpr int width_class(int) { return 8; }
constexpr bool kStartsLast = false;
#endif

// Scales the integer sums of one group, which is the `half` of a row's step `x`, and adds them to the vector `v` of that
// row's totals.
template <bool Offsets>
CE_INLINE void add_group(Vec& totals, IntVec dot, const Int8Step& x, int half, const Affine& affine, int group, int v) {
  totals += as_floats(dot) * (affine.scale[group][v] * x.scale);
  if constexpr (Offsets) totals += affine.offset[group][v] * x.sums[half];
}

constexpr int kIntegerRows = kLanes == 16 ? 6 : 4;

// sums[Rows, kPanel] += x[Rows, steps] * codes. Rows of `x` are kChunkSteps apart.
// Without Offsets, each offset is the scale times minus the format's zero.
template <int Bits, bool Table, int Width, int Group, int Rows, bool Offsets>
__attribute__((noinline)) void integer_tile(const Int8Step* x, const char* codes, int steps, const Affine& affine,
                                            BitVec table, float* sums, PanelPrefetch& shared) {
  constexpr int kQuads = Group / 4, kGroups = kStep / Group, kRegisters = kLanes == 16 ? 12 : 8;
  constexpr int Vecs =
      std::clamp(std::bit_floor<unsigned>(kRegisters / Rows / DotProducts<Width>::kParts), 1u, unsigned{kVecs});
  PanelPrefetch ahead = shared;
  for (int first = 0; first < kVecs; first += Vecs) {
    Vec totals[Rows][Vecs];
    CE_UNROLL
    for (int i = 0; i < Rows * Vecs; ++i)
      totals[i / Vecs][i % Vecs] = load(sums + i / Vecs * kPanel + (first + i % Vecs) * kLanes);
    for (int s = 0; s < steps; ++s) {
      ahead.keep_up(Rows * Vecs);
      CE_UNROLL
      for (int half = 0; half < kGroups; ++half) {
        const int group = s * kGroups + half;
        auto start = [&](int r) CE_INLINED {
          const Int8Step& own = x[r * kChunkSteps + s];
#ifdef CE_SDOT
          if constexpr (Width == 8) return (Offsets ? 0 : own.starts[half]) + own.biases[half];
#endif
          return Offsets ? 0 : own.starts[half];
        };
        DotProducts<Width> dots[Rows][Vecs];
        CE_UNROLL
        for (int i = 0; i < Rows * Vecs; ++i)
          dots[i / Vecs][i % Vecs].wide = IntVec{} + (kStartsLast ? 0 : start(i / Vecs));
        CE_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          BitVec levels[Vecs];
          CE_UNROLL
          for (int v = 0; v < Vecs; ++v) {
            levels[v] = load_quad<Bits>(codes + s * Bits * kQuadBytes, half * kQuads + quad, first + v);
            if constexpr (Table) levels[v] = byte_levels(table, levels[v]);
#ifdef CE_MADDUBS
            asm("" : "+v"(levels[v]));  // or each row loads them again
#endif
          }
          CE_UNROLL
          for (int r = 0; r < Rows; ++r) {
#ifdef CE_SDOT
            const int8x16_t four = vld1q_s8(x[r * kChunkSteps + s].values + half * Group + quad / 4 * 16);
#else
            const int32_t four = load_as<int32_t>(x[r * kChunkSteps + s].values + half * Group + 4 * quad);
#endif
            CE_UNROLL
            for (int v = 0; v < Vecs; ++v) dots[r][v].add(quad, kQuads, levels[v], four);
          }
        }
        CE_UNROLL
        for (int i = 0; i < Rows * Vecs; ++i) {
          const int r = i / Vecs, v = i % Vecs;
          const Int8Step& own = x[r * kChunkSteps + s];
          const IntVec dot = dots[r][v].wide + (kStartsLast ? start(r) : 0);
          add_group<Offsets>(totals[r][v], dot, own, half, affine, group, first + v);
        }
      }
    }
    CE_UNROLL
    for (int i = 0; i < Rows * Vecs; ++i)
      store(sums + i / Vecs * kPanel + (first + i % Vecs) * kLanes, totals[i / Vecs][i % Vecs]);
  }
  shared = ahead;
}

}  // namespace ce
