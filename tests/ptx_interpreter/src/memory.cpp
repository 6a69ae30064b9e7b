#include "memory.h"

#include <algorithm>

namespace ptx {

void GlobalMemory::add(uint64_t address, uint64_t bytes, Use use) {
  const Cell first = use == Use::kOutput ? kUnwritten : kWrittenEarlier;
  buffers_.push_back({address, bytes, std::vector<Cell>(use == Use::kInput ? 0 : bytes, first)});
}

bool GlobalMemory::contains(uint64_t address) const {
  return std::ranges::any_of(
      buffers_, [=](const Buffer& buffer) { return address - buffer.address < buffer.bytes; });
}

Location GlobalMemory::locate(uint64_t address, uint64_t bytes, bool for_writing) {
  for (Buffer& buffer : buffers_) {
    const uint64_t offset = address - buffer.address;
    if (offset >= buffer.bytes || bytes > buffer.bytes - offset) continue;
    if (for_writing && buffer.cells.empty()) {
      fail("out-of-bounds", "a write to an input, at global address ", Hex{address});
    }
    return {Space::kGlobal, address, reinterpret_cast<uint8_t*>(address),
            buffer.cells.empty() ? nullptr : &buffer.cells[offset]};
  }
  std::string known;
  for (const Buffer& buffer : buffers_) known += cat(" ", Hex{buffer.address}, "+", buffer.bytes);
  fail("out-of-bounds", bytes, " bytes at global address ", Hex{address},
       " are in none of the buffers", known);
}

void GlobalMemory::end_launch() {
  for (Buffer& buffer : buffers_) {
    for (Cell& cell : buffer.cells) cell = cell == kUnwritten ? kUnwritten : kWrittenEarlier;
  }
}

}  // namespace ptx
