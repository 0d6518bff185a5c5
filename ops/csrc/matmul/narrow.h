// Widens codes of fewer than four bits to nibbles. See quantization/narrow.py for their layout.
#pragma once

#include "matmul.h"

namespace ce {

struct Narrowing {
  int64_t low_bits, high_bits, top_bit, entry_codes;

  bool is_used() const { return low_bits || top_bit >= 0; }
};

CE_INLINE BitVec gather(const uint32_t* table, BitVec indices) {
#if defined(__AVX512F__)
  return (BitVec)_mm512_i32gather_epi32((__m512i)indices, table, 4);
#elif defined(__AVX2__)
  return (BitVec)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)indices, 4);
#else
  BitVec entries;
  for (int i = 0; i < kLanes; ++i) entries[i] = table[indices[i]];
  return entries;
#endif
}

// Writes the words [first, first + count) of a panel as to[count, kPanel]. Both are whole steps, of four words each.
// EntryCodes is the narrowing's.
template <int EntryCodes>
void widen_words(const Narrowing narrowing, const uint32_t* low, int64_t depth, const uint32_t* codebook, int64_t first,
                 int count, uint32_t* to) {
  constexpr int kIndicesInWord = EntryCodes ? 8 / EntryCodes : 0;
  const int64_t fields = depth / std::max(EntryCodes, 1);
  const uint32_t* high = low + fields * narrowing.low_bits / 32 * kPanel;
  const uint32_t* top = high + ceil_div(fields * narrowing.high_bits, 32) * kPanel;
  const uint32_t high_mask = ((1 << narrowing.high_bits) - 1) << 8;
  for (uint64_t word = first; word < uint64_t(first + count); word += 4, to += 4 * kPanel) {
    for (int column = 0; column < kPanel; column += kLanes) {
      auto stored = [&](const uint32_t* section, uint64_t at) { return load_as<BitVec>(section + at * kPanel + column); };
      // A step's high bits lie in one word.
      const uint64_t first_high_bit = word * kIndicesInWord * narrowing.high_bits;
      BitVec high_bits = narrowing.high_bits ? stored(high, first_high_bit / 32) >> first_high_bit % 32 : BitVec{};
      const BitVec top_bits = narrowing.top_bit >= 0 ? stored(top, word / 4) : BitVec{};
      CE_UNROLL
      for (int i = 0; i < 4; ++i) {
        BitVec nibbles = (top_bits >> i & 0x11111111) << (narrowing.top_bit & 3);
        if (!EntryCodes && narrowing.low_bits) nibbles |= stored(low, word / 2 + i / 2) >> i % 2 * 2 & 0x33333333;
        CE_UNROLL
        for (int half = 0; half < kIndicesInWord; ++half, high_bits >>= narrowing.high_bits) {
          const int field = i * kIndicesInWord + half;
          const BitVec low_byte = stored(low, word / 4 * kIndicesInWord + field / 4) >> field % 4 * 8 & 0xff;
          nibbles |= gather(codebook, low_byte | (high_bits << 8 & high_mask)) << 4 * half;
        }
        std::memcpy(to + i * kPanel + column, &nibbles, sizeof nibbles);
      }
    }
  }
}

}  // namespace ce
