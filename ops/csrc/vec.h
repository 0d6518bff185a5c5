// Vectors of float32 at the machine's width, on the compiler's vector types, and the 16-bit formats that widen to them.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(CE_WIDE)
#include <arm_neon.h>
#define CE_NEON
#endif

#define CE_INLINE inline __attribute__((always_inline))
#define CE_UNROLL _Pragma("GCC unroll 32")

namespace ce {

using c10::BFloat16;
using c10::Half;

// kTileRows is how many rows of two vectors the registers can accumulate.
// CE_WIDE gives AVX-512's sizes to a build without AVX, so that any machine can test them.
#if defined(__AVX512F__) || defined(CE_WIDE)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX__)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 8;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif

constexpr const char* kInstructionSet =
#if defined(__AVX512F__)
    "AVX-512"
#elif defined(__AVX2__)
    "AVX2"
#elif defined(__aarch64__)
    "NEON"
#else
    "baseline"
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    "+VNNI"
#endif
#if defined(__AVX512BF16__)
    "+BF16"
#endif
#if defined(CE_AMX)
    "+AMX"
#elif defined(CE_AMX_STAND_IN)
    "+AMX's stand-in"
#endif
#if defined(__ARM_FEATURE_DOTPROD)
    "+DotProd"
#endif
    ;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IntVec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t BitVec __attribute__((vector_size(kLanes * 4)));
typedef uint16_t ShortVec __attribute__((vector_size(kLanes * 2)));

template <class V>
CE_INLINE V load_as(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

CE_INLINE Vec splat(float x) { return x - Vec{}; }
CE_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
CE_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
CE_INLINE Vec load(const BFloat16* from) {
#ifdef CE_NEON
  return (Vec)vshll_n_u16(load_as<uint16x4_t>(from), 16);
#else
  return (Vec)(__builtin_convertvector(load_as<ShortVec>(from), BitVec) << 16);
#endif
}
CE_INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(__AVX__) && defined(__F16C__)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(CE_NEON)
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(load_as<uint16x4_t>(from)));
#else
  Vec v;
  for (int i = 0; i < kLanes; ++i) v[i] = from[i];
  return v;
#endif
}

CE_INLINE Vec load(const int8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#elif defined(CE_NEON)
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load_as<int32_t>(from)));
  return (Vec)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
#else
  typedef int8_t ByteVec __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(__builtin_convertvector(load_as<ByteVec>(from), IntVec), Vec);
#endif
}

// Rounds to the nearest, as torch does.
template <class T>
CE_INLINE void convert(const float* from, int64_t count, T* to) {
  int64_t i = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; i + kLanes <= count; i += kLanes) {
      const Vec v = load(from + i);
      const BitVec bits = (BitVec)v, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      const ShortVec narrow = __builtin_convertvector(v == v ? nearest : BitVec{} + 0x7fc0, ShortVec);
      std::memcpy(static_cast<void*>(to + i), &narrow, sizeof narrow);
    }
  }
#if defined(CE_NEON) || (defined(__AVX__) && defined(__F16C__))
  if constexpr (std::is_same_v<T, Half>) {
    for (; i + kLanes <= count; i += kLanes) {
#if defined(CE_NEON)
      const float16x4_t narrow = vcvt_f16_f32(vld1q_f32(from + i));
#elif defined(__AVX512F__)
      const __m256i narrow = _mm512_cvtps_ph(load(from + i), _MM_FROUND_TO_NEAREST_INT);
#else
      const __m128i narrow = _mm256_cvtps_ph(load(from + i), _MM_FROUND_TO_NEAREST_INT);
#endif
      std::memcpy(static_cast<void*>(to + i), &narrow, sizeof narrow);
    }
  }
#endif
  std::copy(from + i, from + count, to + i);
}

CE_INLINE IntVec lane_numbers() {
  IntVec v;
  for (int i = 0; i < kLanes; ++i) v[i] = i;
  return v;
}

// One bit for each lane in which a comparison held.
CE_INLINE uint32_t lanes_set(IntVec held) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)held, (__m512i)held);
#elif defined(__AVX__)
  return _mm256_movemask_ps((__m256)held);
#elif defined(CE_NEON)
  return vaddvq_s32((int32x4_t)(held & IntVec{1, 2, 4, 8}));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= (held[i] & 1) << i;
  return bits;
#endif
}

CE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
CE_INLINE IntVec max(IntVec a, IntVec b) { return a > b ? a : b; }

template <class V, class F>
CE_INLINE V fold(V v, F combine) {
  CE_UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2) {
    V other;
#if defined(__clang__)
    for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ distance];
#else
    other = __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
    v = combine(v, other);
  }
  return v;
}
CE_INLINE float sum_of(Vec v) {
  return fold(v, [](Vec a, Vec b) { return a + b; })[0];
}
CE_INLINE float max_of(Vec v) {
  return fold(v, [](Vec a, Vec b) { return max(a, b); })[0];
}

// e^x for x <= 0, within 2e-7 relative. Exactly 0 below e^-87, so that masked scores weigh nothing. NaN stays NaN.
CE_INLINE Vec exp_nonpositive(Vec x) {
  const IntVec vanishes = x < -87.0f;
  x = vanishes ? Vec{} : x;
  // Adding 1.5 * 2^23 rounds to an integer n, and leaves n in the low bits.
  const Vec shifted = x * 1.44269504089f + 12582912.0f, n = shifted - 12582912.0f;
  const Vec r = x - n * 0.693145751953125f - n * 1.42860682e-6f;
  Vec p = splat(1.0f / 5040);
  p = p * r + 1.0f / 720;
  p = p * r + 1.0f / 120;
  p = p * r + 1.0f / 24;
  p = p * r + 1.0f / 6;
  p = p * r + 0.5f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  return vanishes ? Vec{} : p * (Vec)(((BitVec)shifted + 127) << 23);
}

CE_INLINE Vec tanh(Vec x) {
  const Vec size = max(x, -x), e = exp_nonpositive(size * -2.0f), square = x * x;
  const Vec far = (1.0f - e) / (1.0f + e);
  // Near zero, 1 - e cancels; the series does not.
  const Vec near = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315)));
  return size < 0.15f ? near : (x < 0.0f ? -far : far);
}

// Calls f(std::integral_constant<int, rows>), so that a tile's height is a constant and its sums stay in registers.
template <int Max = kTileRows, class F>
CE_INLINE void with_rows(int rows, F&& f) {
  if (rows == Max) {
    f(std::integral_constant<int, Max>{});
  } else if constexpr (Max > 1) {
    with_rows<Max - 1>(rows, f);
  }
}

}  // namespace ce
