// How a tile lies in shared memory, and how the tensor cores are told so.
#pragma once

#include <cstdint>

#include "base.h"
#include "common/traits.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// kRows x kCols, as panels 128 bytes wide. Within a panel the 16-byte chunks of row r are permuted
// by r % 8: TMA's 128-byte swizzle, which repeats every 1,024 bytes.
template <DataType kType, int kRows, int kCols>
struct alignas(1024) Tile {
  static constexpr int kPanelCols = kPanelRowBytes / Element<kType>::kBytes;
  static constexpr int kPanels = kCols / kPanelCols;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kChunkCols = 16 / Element<kType>::kBytes;

  __device__ __forceinline__ uint32_t row_address(int panel, int row) const {
    return ptx::shared_address(this) + panel * kPanelBytes + row * kPanelRowBytes;
  }

  // The 16 bytes of `row` from column kChunkCols * chunk on.
  __device__ __forceinline__ uint32_t chunk_address(int row, int chunk) const {
    return row_address(chunk / 8, row) + ((chunk ^ row) & 7) * 16;
  }

  uint8_t bytes[kBytes];
};

// A tile as a tensor-core operand, 32 bytes of the reduction at a time (PTX ISA, "Matrix
// Descriptor Format" and "Shared memory descriptor").
template <class TileType>
class Operand {
 public:
  __device__ __forceinline__ Operand(const TileType* tiles, uint32_t index, int first_row = 0)
      : start_(((ptx::shared_address(tiles) & 0x3ffff) >> 4) +
               index * (int{sizeof(TileType)} >> 4) + first_row * (kPanelRowBytes >> 4)) {}

  // The reduction runs along the columns, as for Q and K.
  __device__ __forceinline__ uint64_t along_cols(int step) const {
    return describe(step / 4 * TileType::kPanelBytes + step % 4 * 32, 0);
  }

  // Every group of eight rows is the first one again.
  __device__ __forceinline__ uint64_t first_rows_repeated() const { return describe<0>(0, 0); }

  // The reduction runs along the rows, as for 16-bit V. The leading offset steps from panel to
  // panel.
  __device__ __forceinline__ uint64_t along_rows(int step) const {
    return describe(step * 16 * kPanelRowBytes, TileType::kPanelBytes);
  }

  // Quantised V of two gathered blocks. Each has rows of 64 keys, under the 64-byte swizzle.
  template <int kHalfBytes>
  __device__ __forceinline__ uint64_t along_cols_of_halves(int step) const {
    return describe<8 * kBlockUnit, kSwizzle64>(step / 2 * kHalfBytes + step % 2 * 32, 0);
  }

  // Keeps the compiler from putting off the constructor's work until the first use.
  __device__ __forceinline__ void pin() { ptx::pin(start_); }

 private:
  static constexpr uint32_t kSwizzle128 = 1U << 30;
  static constexpr uint32_t kSwizzle64 = 1U << 31;

  template <uint32_t kStrideBytes = 8 * kPanelRowBytes, uint32_t kSwizzle = kSwizzle128>
  __device__ __forceinline__ uint64_t describe(uint32_t offset, uint32_t leading_bytes) const {
    constexpr uint32_t kVersion = __CUDA_ARCH__ >= 1000 ? 1U << 14 : 0;
    constexpr uint32_t kHigh = kSwizzle | kVersion | kStrideBytes >> 4;
    const uint32_t low = start_ + ((offset >> 4) | (leading_bytes >> 4) << 16);
    return uint64_t{kHigh} << 32 | low;
  }

  uint32_t start_;
};

// One step of PV's reduction.
template <class Config, class TileType>
__device__ __forceinline__ uint64_t values_at(const Operand<TileType>& values, int step) {
  if constexpr (!Config::kValuesAreTransposed) {
    return values.along_rows(step);
  } else if constexpr (Config::kGathers) {
    return values.template along_cols_of_halves<Config::kValueHalfBytes>(step);
  } else {
    return values.along_cols(step);
  }
}

}  // namespace b200_attn
