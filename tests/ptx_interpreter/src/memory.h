// Global memory is the host's own: the buffers that the caller has declared, at their addresses.
#pragma once

#include <vector>

#include "shadow.h"

namespace ptx {

struct Cta;

// Generic addresses of the other spaces lie in windows that no host pointer can reach.
inline constexpr int kWindowShift = 56;
constexpr uint64_t window_of(Space space) {
  return space == Space::kGlobal ? 0 : (0xA0 + static_cast<uint64_t>(space)) << kWindowShift;
}

// Bytes that are known to be in bounds.
struct Location {
  Space space = Space::kGlobal;
  uint64_t address = 0;
  uint8_t* data = nullptr;
  Cell* cells = nullptr;  // null where nothing can race
  Cta* cta = nullptr;     // the owner of shared memory

  void record(Recorder& recorder, size_t bytes) const {
    if (cells != nullptr) recorder.touch(cells, bytes, space, address);
  }
};

// driver.py passes these by their number.
enum class Use {
  kInput,    // it may not be written
  kOutput,   // it starts unwritten
  kUpdated,  // it has a value already, and may be written
};

class GlobalMemory {
 public:
  void add(uint64_t address, uint64_t bytes, Use use);
  [[nodiscard]] bool contains(uint64_t address) const;
  Location locate(uint64_t address, uint64_t bytes, bool for_writing);
  // Orders everything so far before the next launch.
  void end_launch();

 private:
  struct Buffer {
    uint64_t address;
    uint64_t bytes;
    std::vector<Cell> cells;  // empty for an input
  };

  std::vector<Buffer> buffers_;
};

}  // namespace ptx
