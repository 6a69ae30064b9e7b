#include "parser.h"

#include <algorithm>
#include <utility>

#include "base.h"

namespace ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

bool is_word_char(char c) {
  return is_letter(c) || is_digit(c) || c == '_' || c == '$' || c == '%' || c == '.';
}

// Words keep their dots and double colons, so an opcode with its modifiers is one token.
class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { advance(); }

  std::string_view peek() const { return token_; }
  int line() const { return line_; }

  std::string next() {
    if (token_.empty()) fail("unsupported", "the text ends too early");
    std::string token(token_);
    advance();
    return token;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("unsupported", "expected '", token, "' before '", token_, "'");
  }

  int64_t integer() {
    const bool negative = accept("-");
    if (token_.empty() || !is_digit(token_[0])) fail("unsupported", "not a number: ", token_);
    const auto value = static_cast<int64_t>(std::stoull(next(), nullptr, 0));
    return negative ? -value : value;
  }

  void skip_line() {
    for (const int start = line_; line_ == start && !token_.empty();) advance();
  }

  void skip_past(std::string_view token) {
    while (next() != token) {
    }
  }

 private:
  bool at(std::string_view prefix) const { return text_.substr(position_).starts_with(prefix); }

  void move_to(size_t position) {
    for (; position_ < std::min(position, text_.size()); ++position_) {
      line_ += text_[position_] == '\n';
    }
  }

  void skip_blanks() {
    while (position_ < text_.size()) {
      if (is_blank(text_[position_])) {
        move_to(position_ + 1);
      } else if (at("//")) {
        move_to(text_.find('\n', position_));
      } else if (at("/*")) {
        move_to(std::min(text_.find("*/", position_), text_.size()) + 2);
      } else {
        return;
      }
    }
  }

  void advance() {
    skip_blanks();
    const size_t start = position_;
    if (at("\"")) {
      move_to(std::min(text_.find('"', start + 1), text_.size()) + 1);
    } else {
      while (position_ < text_.size() && (is_word_char(text_[position_]) || at("::"))) {
        position_ += text_[position_] == ':' ? 2 : 1;
      }
      if (position_ == start) move_to(start + 1);
    }
    token_ = text_.substr(start, position_ - start);
  }

  std::string_view text_;
  std::string_view token_;
  size_t position_ = 0;
  int line_ = 1;
};

int type_bits(const std::string& type) {
  if (type == ".pred") return 1;
  const size_t digits = type.find_first_of("0123456789");
  if (digits == std::string::npos || type[1] == 'v') fail("unsupported", "type ", type);
  return std::stoi(type.substr(digits)) * (type.ends_with("x2") ? 2 : 1);
}

bool is_space(std::string_view token) {
  return token == ".shared" || token == ".local" || token == ".global" || token == ".const";
}

class Parser {
 public:
  explicit Parser(std::string_view text) : lexer_(text) {}

  Module run() {
    try {
      while (!lexer_.peek().empty()) top_level();
    } catch (Finding& finding) {
      finding.line = lexer_.line();
      finding.message = cat("line ", finding.line, ": ", finding.message);
      throw;
    }
    if (module_.entry.empty()) fail("unsupported", "the text has no entry");
    return std::move(module_);
  }

 private:
  void top_level() {
    const std::string_view token = lexer_.peek();
    if (token == ".target") {
      lexer_.next();
      module_.target = lexer_.peek();
      lexer_.skip_line();
    } else if (token == ".version" || token == ".address_size" || token == ".file") {
      lexer_.skip_line();
    } else if (token == ".visible" || token == ".extern" || token == ".weak") {
      if (lexer_.next() == ".extern" && lexer_.accept(".func")) lexer_.skip_past(";");
    } else if (token == ".section") {
      lexer_.skip_past("}");
    } else if (is_space(token)) {
      variable();
      lexer_.skip_past(";");
    } else {
      lexer_.expect(".entry");
      entry();
    }
  }

  void variable() {
    Variable result{.space = lexer_.next().substr(1)};
    bool is_pointer = false;  // whose alignment is that of its target
    while (lexer_.peek().starts_with('.')) {
      const std::string word = lexer_.next();
      if (word.starts_with(".ptr") || is_space(word)) {
        is_pointer = true;
      } else if (word == ".align") {
        const auto alignment = static_cast<uint32_t>(lexer_.integer());
        if (!is_pointer) result.alignment = alignment;
      } else {
        result.bytes = type_bits(word) / 8;
      }
    }
    result.alignment = std::max(result.alignment, result.bytes);
    result.name = lexer_.next();
    if (lexer_.accept("[")) {
      result.is_string = result.space == "global" && result.bytes == 1 && lexer_.peek() != "]";
      result.bytes *= lexer_.peek() == "]" ? 0 : lexer_.integer();
      lexer_.expect("]");
    }
    if (result.is_string && lexer_.accept("=")) initialiser(result);
    module_.variables.push_back(result);
  }

  void initialiser(Variable& string) {
    lexer_.expect("{");
    do {
      string.initialiser += static_cast<char>(lexer_.integer());
    } while (lexer_.accept(","));
    lexer_.expect("}");
    if (string.initialiser.size() > string.bytes) fail("unsupported", "too long an initialiser");
  }

  void entry() {
    if (!module_.entry.empty()) fail("unsupported", "a second entry");
    module_.entry = lexer_.next();
    lexer_.expect("(");
    while (!lexer_.accept(")")) {
      variable();
      lexer_.accept(",");
    }
    while (!lexer_.accept("{")) {
      uint32_t& product = module_.directives[lexer_.next().substr(1)] = 1;
      while (!lexer_.peek().empty() && is_digit(lexer_.peek()[0])) {
        product *= lexer_.integer();
        lexer_.accept(",");
      }
    }
    block(-1);
  }

  void block(int parent) {
    const int scope = static_cast<int>(module_.scopes.size());
    module_.scopes.push_back({.parent = parent});
    while (!lexer_.accept("}")) {
      if (lexer_.accept("{")) {
        block(scope);
      } else if (lexer_.peek() == ".loc") {
        lexer_.skip_line();
      } else if (lexer_.accept(".pragma")) {
        lexer_.skip_past(";");
      } else if (lexer_.peek() == ".reg" || lexer_.peek().starts_with(".reg.")) {
        registers(module_.scopes[scope]);
      } else if (lexer_.accept(".param")) {
        const int bits = type_bits(lexer_.next());
        module_.scopes[scope].register_bits[cat('[', lexer_.next(), ']')] = bits;
        lexer_.expect(";");
      } else if (is_space(lexer_.peek())) {
        variable();
        lexer_.expect(";");
      } else {
        label_or_statement(scope);
      }
    }
  }

  void registers(Scope& scope) {
    const std::string joined_type = lexer_.next().substr(4);  // as in ".reg.b32"
    const int bits = type_bits(joined_type.empty() ? lexer_.next() : joined_type);
    do {
      std::string name = lexer_.next();
      if (lexer_.accept("<")) {
        name += '<';
        lexer_.skip_past(">");
      }
      scope.register_bits[name] = bits;
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  void label_or_statement(int scope) {
    Statement statement{.line = lexer_.line(), .scope = scope};
    if (lexer_.accept("@")) statement.guard = atom();
    statement.opcode = lexer_.next();
    if (lexer_.accept(":")) return label(module_.scopes[scope], statement.opcode);
    if (!lexer_.accept(";")) statement.operands = operands(";");
    statement.labelled = std::exchange(after_label_, false);
    module_.statements.push_back(std::move(statement));
  }

  void label(Scope& scope, const std::string& name) {
    if (lexer_.accept(".branchtargets")) {
      for (const Operand& target : operands(";")) scope.branch_targets[name].push_back(target.text);
    } else {
      scope.labels[name] = module_.statements.size();
      after_label_ = true;
    }
  }

  std::vector<Operand> operands(std::string_view closer) {
    std::vector<Operand> result;
    result.reserve(3);  // as most statements have
    do {
      result.push_back(operand());
    } while (lexer_.accept(","));
    lexer_.expect(closer);
    return result;
  }

  Operand operand() {
    if (lexer_.accept("{")) return {.kind = Operand::kVector, .parts = operands("}")};
    if (lexer_.accept("[")) return {.kind = Operand::kAddress, .parts = operands("]")};
    if (lexer_.accept("(")) return {.kind = Operand::kList, .parts = operands(")")};
    Operand first = atom();
    if (lexer_.accept("|")) return {.kind = Operand::kPair, .parts = {first, atom()}};
    return first;
  }

  Operand atom() {
    Operand result;
    result.negated = lexer_.accept("!") || lexer_.accept("-");
    result.text = lexer_.next();
    if (is_digit(result.text[0])) result.kind = Operand::kNumber;
    if (lexer_.accept("+")) result.offset = lexer_.integer();
    return result;
  }

  Lexer lexer_;
  Module module_;
  bool after_label_ = false;
};

}  // namespace

Module parse(std::string_view text) { return Parser(text).run(); }

}  // namespace ptx
