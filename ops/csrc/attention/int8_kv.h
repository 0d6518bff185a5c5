// What the int8 KV cache does to a head before it is stored. See quantization/kv_cache.py.
#pragma once

#include <cmath>

#include "vec.h"

namespace ce {

template <class C>
constexpr bool kIsInt8 = std::is_same_v<C, int8_t>;

// The fast Walsh-Hadamard transform, in place, of `size` floats that lie `step` apart.
inline void hadamard(float* x, int64_t size, int64_t step) {
  const int64_t group = size & -size;
  for (int64_t half = 1; half < group; half *= 2) {
    for (int64_t first = 0; first < size; first += 2 * half) {
      for (int64_t i = first; i < first + half; ++i) {
        const float a = x[i * step], b = x[(i + half) * step];
        x[i * step] = a + b, x[(i + half) * step] = a - b;
      }
    }
  }
  const float norm = 1 / std::sqrt(float(group));
  for (int64_t i = 0; i < size; ++i) x[i * step] *= norm;
}

// Writes codes that lie `step` apart. Returns their scale, which is not finite if a feature is not.
inline float quantize_head(const float* x, int64_t size, int8_t* codes, int64_t step) {
  float largest = 0, poison = 0;
  for (int64_t i = 0; i < size; ++i) largest = std::max(largest, std::abs(x[i])), poison += x[i] * 0.0f;
  const float inverse = 127 / std::max(largest, 1e-30f);
  for (int64_t i = 0; i < size; ++i) {
    const float shifted = x[i] * inverse + 12582912.0f;  // 1.5 * 2^23 rounds it, and leaves the integer in the low bits
    codes[i * step] = static_cast<int8_t>(load_as<uint32_t>(&shifted));
  }
  return largest / 127 + poison;
}

}  // namespace ce
