// PTX text to statements. The parser knows the grammar and no opcode.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ptx {

struct Operand {
  enum Kind { kName, kNumber, kVector, kAddress, kPair, kList };
  Kind kind = kName;
  std::string text;            // a name or a literal
  bool negated = false;        // !p or -1
  int64_t offset = 0;          // name + offset
  std::vector<Operand> parts;  // of {a, b}, [a, {b}], a|b or (a, b)
};

struct Statement {
  int line = 0;
  int scope = 0;
  bool labelled = false;
  Operand guard;  // with empty text if there is none
  std::string opcode;
  std::vector<Operand> operands;
};

// Inline assembly repeats names in nested braces, so each pair of braces has its own.
struct Scope {
  int parent = -1;
  // A family %r<9> is listed as "%r<". A call's argument is a register too, listed as "[name]".
  std::map<std::string, int> register_bits;
  std::map<std::string, size_t> labels;  // to the index of the next statement
  std::map<std::string, std::vector<std::string>> branch_targets;
};

struct Variable {
  std::string space;  // "param", "shared", "local", "global" or "const"
  std::string name;
  uint32_t alignment = 1;
  uint32_t bytes = 0;       // 0 for an array of unknown size
  bool is_string = false;   // a global array of bytes
  std::string initialiser;  // of a string; the bytes after it are zero
};

struct Module {
  std::string entry;
  std::string target;
  std::map<std::string, uint32_t> directives;  // of the entry, as in "maxntid" -> 384
  std::vector<Variable> variables;
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
};

// The text must hold exactly one entry.
Module parse(std::string_view text);

}  // namespace ptx
