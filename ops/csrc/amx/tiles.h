// The tile registers and instructions of Intel's AMX, and a stand-in for them that lets any CPU test their users.
//
// CE_AMX has the kernels use tiles. CE_AMX_STAND_IN does too, but computes each instruction in plain C++.
#pragma once

#include <cstdlib>

#include "vec.h"

namespace ce::amx {

#if defined(CE_AMX) || defined(CE_AMX_STAND_IN)
constexpr bool kIsOn = true;
#else
constexpr bool kIsOn = false;
#endif

constexpr int kRows = 16;      // of a whole tile
constexpr int kRowBytes = 64;  // likewise

// The first register of each role. A left tile has rows of activations. A row of a right tile has 16 columns, with four
// bytes of depth for each.
constexpr int kSums = 0, kLeft = 4, kRight = 6, kRegisters = 8;

// The operand of `ldtilecfg`.
struct alignas(64) Config {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  explicit Config(int depth_bytes) {
    for (int tile = 0; tile < kRegisters; ++tile) {
      row_bytes[tile] = kLeft <= tile && tile < kRight ? depth_bytes : kRowBytes;
      rows[tile] = tile >= kRight ? depth_bytes / 4 : kRows;
    }
  }
};
static_assert(sizeof(Config) == 64);

// While a Tiles lives, the calling thread's registers are shaped for products over `depth_bytes` of each left row.
// Other libraries shape them too, so none outlives its op, and a thread has one at a time.
#ifdef CE_AMX
// GCC's intrinsics do not say which memory they touch, and the compiler then drops or moves the stores before them.
struct Tiles {
  explicit Tiles(int depth_bytes) {
    const Config config(depth_bytes);
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  Tiles(const Tiles&) = delete;
  ~Tiles() { asm volatile("tilerelease"); }

  template <int Tile>
  CE_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  CE_INLINE void load(const void* from, int64_t stride_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(Tile) : "memory");
  }
  template <int Tile>
  CE_INLINE void store(void* to, int64_t stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride_bytes), "i"(Tile) : "memory");
  }
  template <int Sums, int Left, int Right>
  CE_INLINE void add_bfloat16_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
  // The left bytes are signed, and the right ones are not.
  template <int Sums, int Left, int Right>
  CE_INLINE void add_byte_products() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
};
#else
class Tiles {
 public:
  explicit Tiles(int depth_bytes) : config_(depth_bytes) {
    if (is_configured_) std::abort();
    is_configured_ = true;
  }
  Tiles(const Tiles&) = delete;
  ~Tiles() { is_configured_ = false; }

  template <int Tile>
  void zero() {
    std::memset(bytes_[Tile], 0, sizeof bytes_[Tile]);
  }
  template <int Tile>
  void load(const void* from, int64_t stride_bytes) {
    for (int r = 0; r < config_.rows[Tile]; ++r) {
      std::memcpy(bytes_[Tile][r], static_cast<const char*>(from) + r * stride_bytes, config_.row_bytes[Tile]);
    }
  }
  template <int Tile>
  void store(void* to, int64_t stride_bytes) {
    for (int r = 0; r < config_.rows[Tile]; ++r) {
      std::memcpy(static_cast<char*>(to) + r * stride_bytes, bytes_[Tile][r], config_.row_bytes[Tile]);
    }
  }
  // An instruction's products are summed apart, so that a result shows where its depth was cut, as the hardware's may.
  template <int Sums, int Left, int Right>
  void add_bfloat16_products() {
    add_products<float, BFloat16, BFloat16>(Sums, Left, Right);
  }
  template <int Sums, int Left, int Right>
  void add_byte_products() {
    add_products<int32_t, int8_t, uint8_t>(Sums, Left, Right);
  }

 private:
  template <class Sum, class L, class R>
  void add_products(int sums, int left, int right) {
    constexpr int kInLane = 4 / sizeof(L);
    for (int r = 0; r < kRows; ++r) {
      for (int column = 0; column < kRowBytes; column += 4) {
        Sum added = 0;
        for (int k = 0; k < config_.rows[right] * kInLane; ++k) {
          const L factor = load_as<L>(&bytes_[left][r][k * sizeof(L)]);
          added += Sum(factor) * Sum(load_as<R>(&bytes_[right][k / kInLane][column + k % kInLane * sizeof(R)]));
        }
        added += load_as<Sum>(&bytes_[sums][r][column]);
        std::memcpy(&bytes_[sums][r][column], &added, sizeof added);
      }
    }
  }

  static inline thread_local bool is_configured_ = false;
  const Config config_;
  char bytes_[kRegisters][kRows][kRowBytes];
};
#endif

}  // namespace ce::amx
