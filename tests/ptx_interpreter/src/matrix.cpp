#include "matrix.h"

#include <cstring>

#include "cluster.h"
#include "tensor_map.h"

namespace ptx {
namespace {

constexpr int kWordBytes = sizeof(uint32_t);
constexpr int kDepthWords = kMmaDepthBytes / kWordBytes;
constexpr int kFragmentRows = 16;
constexpr uint64_t kOffsetFields = 0x3FFF | uint64_t{0x3FFF} << 16 | uint64_t{0x3FFF} << 32;

void check_other_bits(uint64_t descriptor, int first_swizzle_bit, uint64_t expected) {
  if ((low_bits(descriptor, first_swizzle_bit) & ~kOffsetFields) != expected) {
    fail("descriptor", "reserved or unmodelled bits in the matrix descriptor ", Hex{descriptor});
  }
}

// Copies a chunk in pieces, to places that are `pitch` words apart.
template <size_t kPieceBytes>
void scatter(uint8_t* first, int pitch, const uint8_t* chunk) {
  for (size_t i = 0; i < kChunkBytes / kPieceBytes; ++i) {
    std::memcpy(first + i * pitch * kWordBytes, chunk + i * kPieceBytes, kPieceBytes);
  }
}

}  // namespace

SharedMatrix SharedMatrix::for_wgmma(uint64_t descriptor, ElementType type, int rows,
                                     bool is_k_major) {
  constexpr uint32_t kWidths[] = {0, 128, 64, 32};
  check_other_bits(descriptor, 62, 0);
  return {descriptor, kWidths[descriptor >> 62], type, rows, is_k_major};
}

SharedMatrix SharedMatrix::for_tcgen05(uint64_t descriptor, ElementType type, int rows,
                                       bool is_k_major) {
  constexpr uint64_t kVersion = uint64_t{1} << 46;
  if (bit_field(descriptor, 46, 3) != 1) {
    fail("descriptor", "bits 46 to 48 of the matrix descriptor ", Hex{descriptor}, " are not 1");
  }
  // Bit 61 selects swizzles that only 32-bit types need; the rest is as for wgmma.
  check_other_bits(descriptor, 62, kVersion);
  return for_wgmma(descriptor & ~kVersion, type, rows, is_k_major);
}

SharedMatrix::SharedMatrix(uint64_t descriptor, uint32_t swizzle_bytes, ElementType type, int rows,
                           bool is_k_major)
    : start_(bit_field(descriptor, 0, 14) * 16),
      leading_offset_(bit_field(descriptor, 16, 14) * 16),
      stride_offset_(bit_field(descriptor, 32, 14) * 16),
      swizzle_bytes_(swizzle_bytes),
      type_(type),
      rows_(rows),
      is_k_major_(is_k_major) {
  // With a base offset of 0, the operand starts in the first of the pattern's eight rows.
  if (swizzle_bytes != 0 && start_ % (8 * swizzle_bytes) >= swizzle_bytes) {
    fail("descriptor", "the matrix at ", Hex{start_}, " starts inside its swizzle pattern");
  }
}

// Memory holds lines that run along K or along MN, in groups of eight.
uint32_t SharedMatrix::address_of(int r, int k) const {
  const uint32_t width = swizzle_bytes_;
  const uint32_t line = is_k_major_ ? r : k;
  const uint32_t byte = (is_k_major_ ? k : r) * bytes_of(type_);  // within the line
  uint32_t offset = 0;
  if (width == 0 && is_k_major_) {
    offset = kChunkBytes * (line % 8) + stride_offset_ * (line / 8) +
             leading_offset_ * (byte / kChunkBytes);
  } else if (width == 0) {
    offset = kChunkBytes * (line % 8) + leading_offset_ * (line / 8) +
             stride_offset_ * (byte / kChunkBytes);
  } else if (is_k_major_) {
    offset = width * (line % 8) + stride_offset_ * (line / 8) + byte;
  } else {
    offset = width * (line % 8) + stride_offset_ * (line / 8) + byte % width +
             leading_offset_ * (byte / width);
  }
  return swizzle(start_ + offset, width);
}

// Visits each 16 bytes that are adjacent in memory, with their first element's (r, k).
template <class Visit>
void SharedMatrix::for_each_chunk(Cta& cta, Visit visit) const {
  const int chunk_elements = kChunkBytes / bytes_of(type_);
  for (int k = 0; k < depth_of(type_); k += is_k_major_ ? chunk_elements : 1) {
    for (int r = 0; r < rows_; r += is_k_major_ ? 1 : chunk_elements) {
      visit(cta.locate_offset(address_of(r, k), kChunkBytes), r, k);
    }
  }
}

void SharedMatrix::record_read(Cta& cta, Recorder& recorder) const {
  for_each_chunk(cta,
                 [&](const Location& chunk, int, int) { chunk.record(recorder, kChunkBytes); });
}

Panel SharedMatrix::load(Cta& cta) const {
  std::vector<uint32_t> words(rows_ * kDepthWords);
  const int element_bytes = bytes_of(type_);
  for_each_chunk(cta, [&](const Location& chunk, int r, int k) {
    const int byte = k * element_bytes;
    auto* first = reinterpret_cast<uint8_t*>(&words[byte / kWordBytes * rows_ + r]);
    if (is_k_major_) {
      scatter<kWordBytes>(first, rows_, chunk.data);
    } else if (element_bytes == 2) {
      scatter<2>(first + byte % kWordBytes, 1, chunk.data);
    } else {
      scatter<1>(first + byte % kWordBytes, 1, chunk.data);
    }
  });
  return unpack_panel(words.data(), rows_, type_);
}

Panel load_a_fragment(const Warp& warp, const std::vector<Reg>& regs, ElementType type) {
  uint32_t words[kDepthWords * kFragmentRows];
  for (int reg = 0; reg < 4; ++reg) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = lane / 4 + 8 * (reg % 2);
      const int word = lane % 4 + 4 * (reg / 2);
      words[word * kFragmentRows + row] = warp.row(regs[reg])[lane];
    }
  }
  return unpack_panel(words, kFragmentRows, type);
}

void accumulate_fragment(Warp& warp, const std::vector<Reg>& accumulator, const float* a,
                         int a_pitch, const Panel& b, Arithmetic arithmetic) {
  constexpr int kMostColumns = 256;
  uint32_t d[kMostColumns * kFragmentRows];
  const auto for_each_element = [&](auto visit) {
    for (int reg = 0; reg < std::ssize(accumulator); ++reg) {
      uint32_t* values = warp.row(accumulator[reg]);
      const auto [first_row, first_column] = accumulator_element(0, reg);
      uint32_t* corner = &d[first_column * kFragmentRows + first_row];
#pragma GCC unroll 32
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto [row, column] = accumulator_element(lane, 0);
        visit(values[lane], corner[column * kFragmentRows + row]);
      }
    }
  };
  for_each_element([](uint32_t in_register, uint32_t& in_matrix) { in_matrix = in_register; });
  multiply_add(d, kFragmentRows, a, a_pitch, kFragmentRows, b, arithmetic);
  for_each_element([](uint32_t& in_register, uint32_t in_matrix) { in_register = in_matrix; });
}

}  // namespace ptx
