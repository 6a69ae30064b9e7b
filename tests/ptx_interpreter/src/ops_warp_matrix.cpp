// ldmatrix, stmatrix, movmatrix and mma.sync.
#include <cstring>

#include "floats.h"
#include "launch.h"
#include "matrix.h"

namespace ptx {
namespace {

constexpr int kSide = 8;
constexpr uint32_t kRowBytes = kSide * sizeof(uint16_t);

// Lane 8 i + r gives the address of row r of matrix i. Register i of lane t holds two neighbours
// from row t / 4, or from column t / 4 if it is transposed.
void decode_transfer(Decoder& decoder) {
  const bool is_store = decoder.opcode() == "stmatrix";
  decoder.require({"sync", "aligned", "m8n8", "b16"});
  const bool transposed = decoder.take("trans");
  const Space space = take_space(decoder);
  std::vector<Reg> regs = is_store ? std::vector<Reg>{} : decoder.destinations(kB32);
  const Address address = decoder.address();
  if (is_store) regs = decoder.sources(kB32);
  if (regs.size() > 4) fail("unsupported", "so many matrices");
  decoder.require({"x" + std::to_string(regs.size())});
  const auto run = [=](Warp& warp, Mask) {
    Recorder recorder = warp.recorder(
        warp.add_access(is_store ? AccessKind::kStore : AccessKind::kLoad, true), kAllLanes);
    uint8_t* rows[kLanes];
    for (int lane = 0; lane < kSide * std::ssize(regs); ++lane) {
      const Location row = warp.locate(space, warp.get(address, lane), kRowBytes, lane, is_store);
      if (row.cta != &warp.cta) fail("out-of-bounds", "a row outside the CTA's shared memory");
      row.record(recorder, kRowBytes);
      rows[lane] = row.data;
    }
    for (size_t i = 0; i < regs.size(); ++i) {
      auto* halves = reinterpret_cast<uint8_t*>(warp.row(regs[i]));
      for (int half = 0; half < kSide * kSide; ++half) {
        const int row = transposed ? half % kSide : half / kSide;
        const int column = transposed ? half / kSide : half % kSide;
        uint8_t* in_memory = rows[i * kSide + row] + 2 * column;
        uint8_t* in_register = halves + 2 * half;
        std::memcpy(is_store ? in_memory : in_register, is_store ? in_register : in_memory, 2);
      }
    }
  };
  decoder.emit(run, Flow::kPlain, Convergence::kWholeWarp);
}

void decode_movmatrix(Decoder& decoder) {
  decoder.require({"sync", "aligned", "m8n8", "trans", "b16"});
  const Reg result = decoder.destination(kB32);
  const Reg source = decoder.source(kB32);
  const auto run = [=](Warp& warp, Mask) {
    uint16_t before[kSide][kSide];
    uint16_t after[kSide][kSide];
    std::memcpy(before, warp.row(source), sizeof(before));
    for (int row = 0; row < kSide; ++row) {
      for (int column = 0; column < kSide; ++column) after[row][column] = before[column][row];
    }
    std::memcpy(warp.row(result), after, sizeof(after));
  };
  decoder.emit(run, Flow::kPlain, Convergence::kWholeWarp);
}

void decode_mma(Decoder& decoder) {
  decoder.require({"sync", "aligned", "m16n8k16", "row", "col", "f32", "f32"});
  const std::string type = decoder.require_any({"bf16", "f16"});
  decoder.require({type});
  const bool is_bf16 = type == "bf16";
  const ElementType element = is_bf16 ? ElementType::kBf16 : ElementType::kF16;
  const std::vector<Reg> d = decoder.destinations(kF32);
  const std::vector<Reg> a = decoder.sources(kB32);
  const std::vector<Reg> b = decoder.sources(kB32);
  const std::vector<Reg> c = decoder.sources(kF32);
  if (d.size() != 4 || a.size() != 4 || b.size() != 2 || c.size() != 4) {
    fail("unsupported", "fragments of these sizes");
  }
  const auto run = [=](Warp& warp, Mask) {
    const Panel from_a = load_a_fragment(warp, a, element);
    Panel from_b(kSide * depth_of(element));
    for (int half = 0; half < 4; ++half) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int k = 8 * (half / 2) + 2 * (lane % 4) + half % 2;
        const uint32_t bits = bit_field(warp.row(b[half / 2])[lane], 16 * (half % 2), 16);
        from_b[k * kSide + lane / 4] = from_half(bits, is_bf16);
      }
    }
    uint32_t addends[4][kLanes];
    for (int i = 0; i < 4; ++i) std::memcpy(addends[i], warp.row(c[i]), sizeof(addends[i]));
    for (int i = 0; i < 4; ++i) std::memcpy(warp.row(d[i]), addends[i], sizeof(addends[i]));
    accumulate_fragment(warp, d, from_a.data(), 16, from_b, {element, element});
  };
  decoder.emit(run, Flow::kPlain, Convergence::kWholeWarp);
}

}  // namespace

void add_warp_matrix_opcodes(OpcodeTable& table) {
  table["ldmatrix"] = table["stmatrix"] = decode_transfer;
  table["movmatrix"] = decode_movmatrix;
  table["mma"] = decode_mma;
}

}  // namespace ptx
