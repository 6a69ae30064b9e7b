// What an opcode's decoding function works with. Whatever it leaves untaken is an error.
#pragma once

#include <initializer_list>
#include <unordered_map>

#include "kernel.h"

namespace ptx {

struct Type {
  enum Kind { kBits, kUnsigned, kSigned, kFloat, kBfloat, kE4m3, kE5m2, kPredicate };
  Kind kind = kBits;
  int bits = 0;   // of one element
  int count = 1;  // 2 for the packed types

  bool is_float() const { return kind == kFloat || kind == kBfloat; }
  bool is_fp8() const { return kind == kE4m3 || kind == kE5m2; }  // only cvt knows these
  int total_bits() const { return bits * count; }
  bool operator==(const Type&) const = default;
};

inline constexpr Type kPred{Type::kPredicate, 1};
inline constexpr Type kB32{Type::kBits, 32};
inline constexpr Type kB64{Type::kBits, 64};
inline constexpr Type kF32{Type::kFloat, 32};

struct Address {
  Reg base;
  int64_t offset = 0;
};

// Gives rows to registers and constants, and addresses to variables.
class Symbols {
 public:
  Symbols(const Module& module, Kernel& kernel);

  Reg temporary(int bits);
  Reg constant(uint64_t value, int bits, bool is_shared_address = false);
  // A register, a special register, or the address of a variable, as `bits` wide.
  Reg find(const std::string& name, int scope, int bits);
  uint32_t label(const std::string& name, int scope) const;
  std::vector<uint32_t> branch_targets(const std::string& name, int scope) const;

 private:
  std::optional<Reg> find_register(const std::string& name, int scope);

  const Module& module_;
  Kernel& kernel_;
  std::vector<std::unordered_map<std::string, Reg>> registers_;  // by scope
  std::map<std::tuple<uint64_t, int, bool>, Reg> constants_;
  std::map<std::string, Constant> variables_;
};

class Decoder {
 public:
  Decoder(const Statement& statement, Symbols& symbols, Kernel& kernel);

  const std::string& opcode() const { return opcode_; }
  int scope() const { return statement_.scope; }
  Symbols& symbols() { return symbols_; }
  Kernel& kernel() { return kernel_; }

  // Modifiers, without their dots.
  bool take(std::string_view modifier);
  void require(std::initializer_list<std::string_view> modifiers);
  std::string take_any(std::initializer_list<std::string_view> choices);  // or ""
  std::string require_any(std::initializer_list<std::string_view> choices);
  // The choice that comes first in the statement, for modifiers whose order matters.
  std::string require_first(std::initializer_list<std::string_view> choices);

  Type take_type();

  // Operands, from left to right.
  size_t operands_left() const { return statement_.operands.size() - next_operand_; }
  const Operand& peek() const;
  const Operand& next();
  Reg source(Type type) { return source(next(), type); }
  Reg source(const Operand& operand, Type type);
  Reg destination(Type type) { return destination(next(), type); }
  Reg destination(const Operand& operand, Type type);
  std::vector<Reg> sources(Type type) { return sources(next(), type); }
  std::vector<Reg> sources(const Operand& operand, Type type);  // {a, b} or a alone
  std::vector<Reg> destinations(Type type);                     // also a|b
  Address address();
  Address address(const Operand& inside_brackets);
  int64_t literal();

  // A statement becomes one or more instructions. Each owns the operands taken since the last.
  Instruction& emit(std::function<void(Warp&, Mask)> run, Flow flow = Flow::kPlain,
                    Convergence convergence = Convergence::kNone);
  Instruction& emit(LanewiseFunction function, const std::vector<Reg>& regs);
  // The slow way to do arithmetic, for forms that are too rare to deserve a vector loop.
  void emit_scalar(Reg destination, std::vector<Reg> sources,
                   std::function<uint64_t(uint64_t, uint64_t, uint64_t)> function);
  void emit_nothing();
  void finish() const;

 private:
  const Statement& statement_;
  Symbols& symbols_;
  Kernel& kernel_;
  std::string opcode_;
  std::vector<std::string_view> modifiers_;  // parts of the statement
  size_t next_operand_ = 0;
  std::vector<uint32_t> reads_;
  std::vector<uint32_t> writes_;
};

// Each file of instructions adds its opcodes. Where two share one, the key includes the first
// modifier, as in "tcgen05.mma", and that modifier is taken before the call.
using OpcodeTable = std::unordered_map<std::string, void (*)(Decoder&)>;
void add_integer_opcodes(OpcodeTable& table);
void add_bit_opcodes(OpcodeTable& table);
void add_move_opcodes(OpcodeTable& table);
void add_float_opcodes(OpcodeTable& table);
void add_convert_opcodes(OpcodeTable& table);
void add_control_opcodes(OpcodeTable& table);
void add_warp_opcodes(OpcodeTable& table);
void add_memory_opcodes(OpcodeTable& table);
void add_barrier_opcodes(OpcodeTable& table);
void add_mbarrier_opcodes(OpcodeTable& table);
void add_tma_opcodes(OpcodeTable& table);
void add_warp_matrix_opcodes(OpcodeTable& table);
void add_wgmma_opcodes(OpcodeTable& table);
void add_tensor_memory_opcodes(OpcodeTable& table);
void add_tcgen05_mma_opcodes(OpcodeTable& table);

Space take_space(Decoder& decoder);
void take_cta_group(Decoder& decoder);  // of a tcgen05 instruction, into the kernel
// For add, mul and the other opcodes that integers share with floats.
void decode_float_arithmetic(Decoder& decoder, Type type);

}  // namespace ptx
