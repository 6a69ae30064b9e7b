// A decoded kernel: instructions whose operands are all rows of a warp's register file.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base.h"
#include "parser.h"

namespace ptx {

class Warp;

enum class Space { kGeneric, kGlobal, kShared, kSharedCluster, kLocal, kParam, kTensor };

// A row holds one 32-bit word for each lane. A 64-bit register takes two rows, seen as 32 long
// words. Narrower values are zero-extended and predicates are 0 or 1. Literals, addresses of
// variables and special registers have rows too, filled before the warp starts.
struct Reg {
  uint32_t row = 0;
  int bits = 0;
};

// The destination's row, then those of the sources.
using Rows = std::array<uint32_t, 5>;
using LanewiseFunction = void (*)(uint32_t* file, const Rows& rows, Mask active);

enum class Flow : uint8_t {
  kPlain,
  kBranch,  // may send lanes elsewhere
  kYield,   // may also wait or wake others, so the scheduler chooses again afterwards
};

enum class Convergence : uint8_t {
  kNone,
  kMembers,    // waits for the lanes in its member mask
  kLiveLanes,  // waits for all lanes that have not exited
  kWholeWarp,  // needs all 32 lanes
};

struct Instruction {
  LanewiseFunction lanewise = nullptr;  // pure arithmetic; everything else has `run`
  Rows rows{};
  Flow flow = Flow::kPlain;
  Convergence convergence = Convergence::kNone;
  bool labelled = false;
  bool is_move = false;
  bool is_wgmma = false;
  bool guard_negated = false;
  std::optional<Reg> guard;
  Reg members;
  int line = 0;
  std::optional<uint32_t> statement;  // that it is the first instruction of
  std::vector<uint32_t> reads;        // rows
  std::vector<uint32_t> writes;
  std::function<void(Warp&, Mask)> run;
};

// The system owns the first KiB of shared memory. A shared address also carries the CTA's rank in
// its cluster, so a kernel that forgets to mask it off fails here as it would on the GPU.
inline constexpr uint32_t kSharedStart = 1024;
inline constexpr int kSharedRankShift = 24;

// The global address of a module's strings, which no host pointer reaches.
inline constexpr uint64_t kStringsStart = uint64_t{1} << 55;

struct Constant {
  Reg reg;
  uint64_t value = 0;
  bool is_shared_address = false;
};

struct ThreadPosition {
  uint32_t thread, block, cta, grid, cluster_size;
};

struct SpecialRegister {
  Reg reg;
  uint32_t (*value)(const ThreadPosition&);
};

struct Parameter {
  uint32_t offset, bytes;
};

struct Kernel {
  std::string name;
  std::string target;  // as in "sm_100a"; empty if the text names none
  std::string text;
  std::map<std::string, uint32_t> directives;
  std::vector<Instruction> code;
  std::vector<uint32_t> statement_starts;  // labels name statements, and this finds their code
  std::vector<std::string> opcodes;        // of each statement, with its modifiers
  std::vector<Constant> constants;
  std::vector<SpecialRegister> special_registers;
  std::vector<Parameter> parameters;
  std::string strings;  // the module's, end to end; they serve only as the messages of assertions
  uint32_t row_count = 0;
  uint32_t parameter_bytes = 0;
  uint32_t local_bytes = 0;
  uint32_t dynamic_shared_start = kSharedStart;
  uint32_t cta_group = 0;  // of all its tcgen05 instructions; 0 if it has none
  bool uses_wgmma = false;

  bool is_in_strings(uint64_t address) const { return address - kStringsStart < strings.size(); }
  // "line 12 `bar.sync 0;`"
  std::string quote(int line) const;
};

// Fails with the rule "unsupported" on any opcode, modifier or operand that is not modelled.
Kernel compile(std::string_view text);

}  // namespace ptx
