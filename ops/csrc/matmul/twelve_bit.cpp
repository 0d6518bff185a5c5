// Encodes a matrix in 12 bits a weight. See twelve_bit.py.
#include "twelve_bit.h"

#include "threads.h"

namespace ce {
namespace {

// `rows` are the panel's [kPanel, depth].
void encode_panel(const TwelveBitMatrix& matrix, int64_t p, const uint16_t* rows, std::vector<Escape>& escapes) {
  const int64_t depth = matrix.depth;
  for (int column = 0; column < kPanel; ++column, rows += depth) {
    int top = 0;
    for (int64_t k = 0; k < depth; ++k) top = std::max(top, rows[k] & 0x7f80);
    const int offset = matrix.offsets[p * kPanel + column] = std::max(top - (15 << 7), 0);
    auto* to = reinterpret_cast<uint16_t*>(matrix.panel(p)) + column;
    for (int64_t k = 0; k < depth; k += kGroup, to += 3 * kPanel) {
      int codes[kGroup];
      CE_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        codes[i] = rows[k + i] - offset;
        if (__builtin_expect((rows[k + i] & 0x7fff) < offset, 0)) {
          codes[i] = 0;
          escapes.push_back({int32_t((k + i) * kPanel + column), rows[k + i]});
        }
      }
      to[0] = codes[0] | (codes[3] & 0x000f) << 11;
      to[kPanel] = codes[1] | (codes[3] & 0x00f0) << 7;
      to[2 * kPanel] = codes[2] | (codes[3] & 0x0700) << 3 | (codes[3] & 0x8000) >> 1;
    }
  }
  std::sort(escapes.begin(), escapes.end(), [](Escape a, Escape b) { return a.place < b.place; });
}

}  // namespace
}  // namespace ce

// Encodes the panels [first, first + count), in order. Returns the escapes so far, or -1 if they would pass `most`.
extern "C" int64_t compile_engine_encode(void* bytes, const uint16_t* rows, int64_t first, int64_t count, int64_t most) {
  const ce::TwelveBitMatrix matrix(bytes);
  std::vector<std::vector<ce::Escape>> escapes(count);
  ce::for_each_task(count, true, [&](int64_t i) {
    ce::encode_panel(matrix, first + i, rows + i * ce::kPanel * matrix.depth, escapes[i]);
  });
  if (!first) matrix.starts[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = matrix.starts[first + i];
    if ((matrix.starts[first + i + 1] = start + escapes[i].size()) > most) return -1;
    std::copy(escapes[i].begin(), escapes[i].end(), matrix.escapes + start);
  }
  return matrix.starts[first + count];
}
