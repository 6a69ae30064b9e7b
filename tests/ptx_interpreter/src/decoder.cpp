#include "decoder.h"

#include <algorithm>
#include <utility>

#include "lanewise.h"
#include "warp.h"

namespace ptx {
namespace {

std::optional<Type> parse_type(std::string_view name) {
  static const std::map<std::string_view, Type> types = {
      {"pred", kPred},
      {"b8", {Type::kBits, 8}},
      {"b16", {Type::kBits, 16}},
      {"b32", kB32},
      {"b64", kB64},
      {"u8", {Type::kUnsigned, 8}},
      {"u16", {Type::kUnsigned, 16}},
      {"u32", {Type::kUnsigned, 32}},
      {"u64", {Type::kUnsigned, 64}},
      {"s8", {Type::kSigned, 8}},
      {"s16", {Type::kSigned, 16}},
      {"s32", {Type::kSigned, 32}},
      {"s64", {Type::kSigned, 64}},
      {"f16", {Type::kFloat, 16}},
      {"f32", kF32},
      {"f64", {Type::kFloat, 64}},
      {"bf16", {Type::kBfloat, 16}},
      {"f16x2", {Type::kFloat, 16, 2}},
      {"f32x2", {Type::kFloat, 32, 2}},
      {"bf16x2", {Type::kBfloat, 16, 2}},
      {"e4m3x2", {Type::kE4m3, 8, 2}},
      {"e5m2x2", {Type::kE5m2, 8, 2}},
  };
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

uint64_t literal_bits(const Operand& operand, Type type) {
  const std::string& text = operand.text;
  const char radix = text.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : '\0';
  if (radix == 'f' || radix == 'd') {
    if (operand.negated || type.total_bits() != (radix == 'f' ? 32 : 64)) {
      fail("unsupported", "the literal ", text, " here");
    }
    return std::stoull(text.substr(2), nullptr, 16);
  }
  if (type == kF32) {
    return std::bit_cast<uint32_t>(operand.negated ? -std::stof(text) : std::stof(text));
  }
  if (type.is_float() || radix == 'b' || text.find('.') != std::string::npos) {
    fail("unsupported", "the literal ", text, " here");
  }
  const uint64_t value = std::stoull(text, nullptr, 0);
  if (type == kPred) return value != 0;
  return operand.negated ? -value : value;
}

const OpcodeTable& opcode_table() {
  static const OpcodeTable table = [] {
    OpcodeTable result;
    for (const auto add :
         {add_integer_opcodes, add_bit_opcodes, add_move_opcodes, add_float_opcodes,
          add_convert_opcodes, add_control_opcodes, add_warp_opcodes, add_memory_opcodes,
          add_barrier_opcodes, add_mbarrier_opcodes, add_tma_opcodes, add_warp_matrix_opcodes,
          add_wgmma_opcodes, add_tensor_memory_opcodes, add_tcgen05_mma_opcodes}) {
      add(result);
    }
    return result;
  }();
  return table;
}

void decode(const Statement& statement, Symbols& symbols, Kernel& kernel) {
  Decoder decoder(statement, symbols, kernel);
  const size_t first_dot = decoder.opcode().size();
  const std::string two_words =
      statement.opcode.substr(0, statement.opcode.find('.', first_dot + 1));
  auto entry = opcode_table().find(two_words);
  if (entry == opcode_table().end()) {
    entry = opcode_table().find(decoder.opcode());
    if (entry == opcode_table().end()) fail("unsupported", "the opcode ", two_words);
  } else if (two_words.size() > first_dot) {
    decoder.take(two_words.substr(first_dot + 1));
  }
  entry->second(decoder);
  decoder.finish();
}

}  // namespace

Decoder::Decoder(const Statement& statement, Symbols& symbols, Kernel& kernel)
    : statement_(statement), symbols_(symbols), kernel_(kernel) {
  const std::string_view words = statement.opcode;
  opcode_ = words.substr(0, words.find('.'));
  for (size_t dot = opcode_.size(); dot < words.size(); dot += 1 + modifiers_.back().size()) {
    modifiers_.push_back(words.substr(dot + 1, words.find('.', dot + 1) - dot - 1));
  }
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::require(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) require_any({modifier});
}

std::string Decoder::take_any(std::initializer_list<std::string_view> choices) {
  for (const std::string_view choice : choices) {
    if (take(choice)) return std::string(choice);
  }
  return "";
}

std::string Decoder::require_any(std::initializer_list<std::string_view> choices) {
  std::string choice = take_any(choices);
  if (choice.empty()) fail("unsupported", "a form without a modifier like .", *choices.begin());
  return choice;
}

std::string Decoder::require_first(std::initializer_list<std::string_view> choices) {
  const auto first = std::ranges::find_first_of(modifiers_, choices);
  return first == modifiers_.end() ? require_any(choices) : require_any({*first});
}

Type Decoder::take_type() {
  for (auto modifier = modifiers_.begin(); modifier != modifiers_.end(); ++modifier) {
    if (const std::optional<Type> type = parse_type(*modifier)) {
      modifiers_.erase(modifier);
      return *type;
    }
  }
  fail("unsupported", "no known type");
}

const Operand& Decoder::peek() const {
  if (operands_left() == 0) fail("unsupported", "too few operands");
  return statement_.operands[next_operand_];
}

const Operand& Decoder::next() {
  const Operand& operand = peek();
  ++next_operand_;
  return operand;
}

Reg Decoder::source(const Operand& operand, Type type) {
  if (operand.kind == Operand::kNumber) {
    return symbols_.constant(literal_bits(operand, type) + operand.offset, type.total_bits());
  }
  if (operand.kind != Operand::kName || operand.offset != 0) fail("unsupported", "an operand");
  const Reg reg = symbols_.find(operand.text, scope(), type.total_bits());
  if (reg.bits < type.total_bits()) fail("unsupported", operand.text, " is too narrow");
  if (operand.negated) {
    if (type != kPred) fail("unsupported", "a negated register");
    const Reg inverse = symbols_.temporary(1);
    auto taken = std::pair(std::exchange(reads_, {}), std::exchange(writes_, {}));
    emit(lanewise([](bool value) { return !value; }), {inverse, reg});
    std::tie(reads_, writes_) = std::move(taken);
    return inverse;
  }
  reads_.push_back(reg.row);
  return reg;
}

Reg Decoder::destination(const Operand& operand, Type type) {
  if (operand.kind != Operand::kName) fail("unsupported", "a destination");
  if (operand.text == "_") return symbols_.temporary(type.total_bits());
  const Reg reg = symbols_.find(operand.text, scope(), type.total_bits());
  if (reg.bits < type.total_bits()) fail("unsupported", operand.text, " is too narrow");
  writes_.push_back(reg.row);
  return reg;
}

std::vector<Reg> Decoder::sources(const Operand& operand, Type type) {
  if (operand.kind != Operand::kVector) return {source(operand, type)};
  std::vector<Reg> result;
  for (const Operand& part : operand.parts) result.push_back(source(part, type));
  return result;
}

std::vector<Reg> Decoder::destinations(Type type) {
  const Operand& operand = next();
  if (operand.kind == Operand::kName) return {destination(operand, type)};
  std::vector<Reg> result;
  for (const Operand& part : operand.parts) {
    const bool is_flag = operand.kind == Operand::kPair && !result.empty();
    result.push_back(destination(part, is_flag ? kPred : type));
  }
  return result;
}

Address Decoder::address() {
  const Operand& operand = next();
  if (operand.kind != Operand::kAddress || operand.parts.size() != 1) {
    fail("unsupported", "an address");
  }
  return address(operand.parts[0]);
}

Address Decoder::address(const Operand& inside_brackets) {
  if (inside_brackets.kind == Operand::kNumber) return {source(inside_brackets, kB64)};
  const Reg base = symbols_.find(inside_brackets.text, scope(), 64);
  reads_.push_back(base.row);
  return {base, inside_brackets.offset};
}

int64_t Decoder::literal() {
  if (peek().kind != Operand::kNumber) fail("unsupported", "a register in place of a literal");
  return static_cast<int64_t>(literal_bits(next(), kB64));
}

Instruction& Decoder::emit(std::function<void(Warp&, Mask)> run, Flow flow,
                           Convergence convergence) {
  Instruction& instruction = kernel_.code.emplace_back();
  instruction.run = std::move(run);
  instruction.flow = flow;
  instruction.convergence = convergence;
  instruction.line = statement_.line;
  instruction.reads = std::exchange(reads_, {});
  instruction.writes = std::exchange(writes_, {});
  if (!statement_.guard.text.empty()) {
    instruction.guard = symbols_.find(statement_.guard.text, scope(), 1);
    instruction.guard_negated = statement_.guard.negated;
  }
  return instruction;
}

Instruction& Decoder::emit(LanewiseFunction function, const std::vector<Reg>& regs) {
  Instruction& instruction = emit(nullptr);
  instruction.lanewise = function;
  for (size_t i = 0; i < regs.size(); ++i) instruction.rows.at(i) = regs[i].row;
  return instruction;
}

void Decoder::emit_scalar(Reg destination, std::vector<Reg> sources,
                          std::function<uint64_t(uint64_t, uint64_t, uint64_t)> function) {
  sources.resize(3, sources.at(0));
  emit([=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      warp.set(destination, lane,
               function(warp.get(sources[0], lane), warp.get(sources[1], lane),
                        warp.get(sources[2], lane)));
    });
  });
}

void Decoder::emit_nothing() {
  emit([](Warp&, Mask) {});
}

void Decoder::finish() const {
  if (!modifiers_.empty()) fail("unsupported", "the modifier .", modifiers_[0]);
  if (operands_left() > 0) fail("unsupported", "too many operands");
}

std::string Kernel::quote(int line) const {
  constexpr size_t kMaxQuote = 110;
  size_t start = 0;
  for (int before = 1; before < line; ++before) start = text.find('\n', start) + 1;
  std::istringstream words(text.substr(start, text.find('\n', start) - start));
  std::string quoted;
  for (std::string word; words >> word;) quoted += (quoted.empty() ? "" : " ") + word;
  if (quoted.size() > kMaxQuote) quoted = quoted.substr(0, kMaxQuote) + "...";
  return cat("line ", line, " `", quoted, "`");
}

Kernel compile(std::string_view text) {
  Module module = parse(text);
  // Running off the end is an exit.
  const int last_line = std::ranges::count(text, '\n') + !text.ends_with('\n');
  module.statements.push_back({.line = last_line, .labelled = true, .opcode = "exit"});
  Kernel kernel{.name = module.entry,
                .target = module.target,
                .text = std::string(text),
                .directives = module.directives};
  kernel.code.reserve(2 * module.statements.size());  // a few take several instructions
  Symbols symbols(module, kernel);
  for (const Statement& statement : module.statements) {
    kernel.statement_starts.push_back(kernel.code.size());
    try {
      decode(statement, symbols, kernel);
    } catch (Finding& finding) {
      finding.line = statement.line;
      finding.message = cat(kernel.quote(statement.line), ": ", finding.message);
      throw;
    }
    Instruction& first = kernel.code.at(kernel.statement_starts.back());
    first.labelled = statement.labelled;
    first.statement = kernel.opcodes.size();
    kernel.opcodes.push_back(statement.opcode);
  }
  return kernel;
}

}  // namespace ptx
