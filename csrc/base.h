// Constants and small types that all host and device code shares.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define B200_ATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define B200_ATTN_HOST_DEVICE inline
#endif

namespace b200_attn {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kQueryTile = 128;
inline constexpr int kKeyTile = 128;
inline constexpr int kElementBytes = 2;  // of the caller's q, k, v and output
// A tile is stored as panels, whose rows are the widest that TMA's swizzle covers.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kMaxSharedBytes = 227 * 1024;
// Block sizes of the helper kernels: those that put work in order, and the others.
inline constexpr int kRankingThreads = 512;
inline constexpr int kHelperThreads = 256;
// The sides of block_mask's blocks are multiples of this.
inline constexpr int kBlockUnit = 64;
// TMA coordinates are signed 32-bit numbers, and a tile may start up to 512 rows past the end.
inline constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1024;
// The most rows of a packed tensor: see Sequence.
inline constexpr int kWindowRows = 1 << 30;

// The last two are never the caller's.
enum class DataType : int32_t { kBf16, kFp16, kInt8, kE4m3 };

enum class Precision : int32_t {
  kExact,
  kEightBit,  // Q and K in INT8, and P and V in e4m3
};

// The only head size of the 8-bit kernels, at which a row of a tile is one panel wide.
inline constexpr int kEightBitHeadDim = 128;

// What a kernel does about masks.
enum class Masking : int32_t {
  kNone,
  kMasked,  // it takes attn_mask and block_mask
  // The same, but each CTA has one query tile, and gathers the blocks of 64 keys that it keeps. It
  // serves the block masks that would cut a masked kernel's tiles: see sparse/views.h.
  kSparse,
};

// A set of ways in which a variant differs from the default one. Most are choices that only a GPU
// can settle, which `python -m b200_attn tune` may pick in its place.
enum class Tuning : int32_t {
  kDefault = 0,
  kSingle = 1,      // Hopper, for tests: no pairs of CTAs
  kPairs = 2,       // Blackwell: a pair of CTAs shares each MMA
  kPaced = 4,       // Blackwell: the two groups of softmax warps take turns at their exponentials
  kPolynomial = 8,  // Blackwell: a quarter of the exponentials are polynomials
  kNarrow = 16,     // fewer query rows for each CTA, which the plan picks where they fit better
};

B200_ATTN_HOST_DEVICE constexpr Tuning operator+(Tuning a, Tuning b) {
  return static_cast<Tuning>(static_cast<int32_t>(a) | static_cast<int32_t>(b));
}

B200_ATTN_HOST_DEVICE constexpr bool includes(Tuning set, Tuning one) { return set + one == set; }

// The least k for which 2^k >= n.
constexpr uint32_t ceil_log2(uint64_t n) {
  uint32_t bits = 0;
  while ((uint64_t{1} << bits) < n) ++bits;
  return bits;
}

// Division of 0 <= n < 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  int32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  Divisor() = default;
  explicit Divisor(int32_t divisor) : value(divisor) {
    const auto wide = static_cast<uint64_t>(divisor);
    shift = ceil_log2(wide);
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - wide) << 32) / wide + 1);
  }

  [[nodiscard]] B200_ATTN_HOST_DEVICE int32_t divide(int32_t n) const {
    const auto bits = static_cast<uint32_t>(n);
    const auto high = static_cast<uint32_t>((uint64_t{bits} * multiplier) >> 32);
    return static_cast<int32_t>((high + bits) >> shift);
  }
};

inline constexpr float kLog4E = 0.7213475204444817F;

// The factors that scale a score and turn it into a logarithm of each base.
struct alignas(8) LogScale {
  float base2 = 0.0F;
  float base_e = 0.0F;
};

B200_ATTN_HOST_DEVICE constexpr LogScale log_scale_of(float scale) {
  return {2 * (scale * kLog4E), scale};
}

// A [batch, head, row, feature] view whose features are adjacent. Strides count elements, and a
// stride of 0 repeats the data.
struct TensorView {
  uint64_t address = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];  // NOLINT(*-avoid-c-arrays): device code cannot use std::array
};

}  // namespace b200_attn
