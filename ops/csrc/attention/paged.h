// Where a sequence's keys and values lie, and how they are prefetched.
#pragma once

#include "int8_kv.h"
#include "tensor.h"

namespace ce {

constexpr int kBlock = 16;  // BLOCK_SIZE in metadata/plan.py
constexpr int kSpan = 128;  // keys scored between two updates of the online softmax

// One KV head of one sequence.
template <class C>
struct PagedHead {
  const C *keys, *values;  // [block, key_size, kBlock] and [block, kBlock, value_size]
  int64_t key_stride, value_stride, key_size, value_size;
  const int64_t* table;
  int64_t origin = 0;  // the position at which the table begins

  const C* key(int64_t position) const { return keys + table[(position - origin) / kBlock] * key_stride + position % kBlock; }
  const C* value(int64_t position) const {
    return values + table[(position - origin) / kBlock] * value_stride + position % kBlock * value_size;
  }

  // Of an int8 cache.
  const float* key_scale(int64_t position) const {
    return reinterpret_cast<const float*>(key(position / kBlock * kBlock) + key_size * kBlock) + position % kBlock;
  }
  const float* value_scale(int64_t position) const {
    return reinterpret_cast<const float*>(value(position / kBlock * kBlock) + value_size * kBlock) + position % kBlock;
  }
};

// The first tile of a span finds nothing in the cache, and a decode has no other. So that tile pulls in the next
// span's blocks as fast as it reads its own, four at a time: several streams get more bandwidth than one.
struct BlockPrefetcher {
  static constexpr int kStreams = 4;
  const void *const *blocks, *const *last;  // the streams now, and the last that there are
  int64_t lines;                            // in a block
  int64_t done = 0;

  template <class C>
  CE_INLINE void step() {
    CE_UNROLL
    for (size_t bytes = 0; bytes < 2 * kLanes * sizeof(C); bytes += 64) {
      __builtin_prefetch(static_cast<const char*>(blocks[done & (kStreams - 1)]) + uint64_t(done) / kStreams * 64, 0, 2);
      if (++done == lines * kStreams) done = 0, blocks = std::min(blocks + kStreams, last);
    }
  }
};

struct NoPrefetcher {
  template <class C>
  void step() {}
};

}  // namespace ce
