#include "decoder.h"

namespace ptx {
namespace {

using Position = const ThreadPosition&;

// Launches are one-dimensional. Time stands still, so no bounded wait ever expires: a wait that
// cannot end is reported as a deadlock instead.
const std::map<std::string, uint32_t (*)(Position)>& special_registers() {
  static const auto table = [] {
    std::map<std::string, uint32_t (*)(Position)> result = {
        {"%tid.x", [](Position p) { return p.thread; }},
        {"%ntid.x", [](Position p) { return p.block; }},
        {"%ctaid.x", [](Position p) { return p.cta; }},
        {"%nctaid.x", [](Position p) { return p.grid; }},
        {"%laneid", [](Position p) { return p.thread % kLanes; }},
        {"%lanemask_lt", [](Position p) { return lane_bit(p.thread % kLanes) - 1; }},
        {"%lanemask_le", [](Position p) { return 2 * lane_bit(p.thread % kLanes) - 1; }},
        {"%lanemask_eq", [](Position p) { return lane_bit(p.thread % kLanes); }},
        {"%lanemask_ge", [](Position p) { return kAllLanes << p.thread % kLanes; }},
        {"%lanemask_gt", [](Position p) { return kAllLanes << p.thread % kLanes << 1; }},
        {"%cluster_ctarank", [](Position p) { return p.cta % p.cluster_size; }},
        {"%cluster_ctaid.x", [](Position p) { return p.cta % p.cluster_size; }},
        {"%cluster_nctarank", [](Position p) { return p.cluster_size; }},
        {"%cluster_nctaid.x", [](Position p) { return p.cluster_size; }},
        {"%clusterid.x", [](Position p) { return p.cta / p.cluster_size; }},
        {"%nclusterid.x", [](Position p) { return p.grid / p.cluster_size; }},
    };
    for (const std::string name : {"tid", "ctaid", "cluster_ctaid", "clusterid"}) {
      for (const char* axis : {".y", ".z"}) result["%" + name + axis] = [](Position) { return 0U; };
    }
    for (const std::string name : {"ntid", "nctaid", "cluster_nctaid", "nclusterid"}) {
      for (const char* axis : {".y", ".z"}) result["%" + name + axis] = [](Position) { return 1U; };
    }
    for (const char* name :
         {"%clock", "%clock64", "%globaltimer", "%globaltimer_lo", "%globaltimer_hi"}) {
      result[name] = [](Position) { return 0U; };
    }
    return result;
  }();
  return table;
}

uint32_t place(uint32_t& end, const Variable& variable) {
  const uint32_t start = round_up(end, variable.alignment);
  end = start + variable.bytes;
  return start;
}

}  // namespace

Symbols::Symbols(const Module& module, Kernel& kernel)
    : module_(module), kernel_(kernel), registers_(module.scopes.size()) {
  for (const Variable& variable : module.variables) {
    if (variable.space == "param") {
      const uint32_t offset = place(kernel.parameter_bytes, variable);
      kernel.parameters.push_back({offset, variable.bytes});
      variables_[variable.name] = {.value = offset};
    } else if (variable.space == "local") {
      variables_[variable.name] = {.value = place(kernel.local_bytes, variable)};
    } else if (variable.is_string) {
      variables_[variable.name] = {.value = kStringsStart + kernel.strings.size()};
      kernel.strings += variable.initialiser;
      kernel.strings.append(variable.bytes - variable.initialiser.size(), '\0');
    } else if (variable.space == "shared" && variable.bytes > 0) {
      variables_[variable.name] = {{}, place(kernel.dynamic_shared_start, variable), true};
    }
  }
  for (const Variable& variable : module.variables) {
    if (variable.space == "shared" && variable.bytes == 0) {
      variables_[variable.name] = {{}, place(kernel.dynamic_shared_start, variable), true};
    }
  }
}

Reg Symbols::temporary(int bits) {
  if (bits > 64) fail("unsupported", "a register of ", bits, " bits");
  const Reg reg{kernel_.row_count, bits};
  kernel_.row_count += bits == 64 ? 2 : 1;
  return reg;
}

Reg Symbols::constant(uint64_t value, int bits, bool is_shared_address) {
  value = low_bits(value, bits);
  const auto [entry, is_new] = constants_.try_emplace({value, bits, is_shared_address});
  if (is_new) {
    entry->second = temporary(bits);
    kernel_.constants.push_back({entry->second, value, is_shared_address});
  }
  return entry->second;
}

std::optional<Reg> Symbols::find_register(const std::string& name, int scope) {
  const std::string family = name.substr(0, name.find_last_not_of("0123456789") + 1) + '<';
  for (; scope >= 0; scope = module_.scopes[scope].parent) {
    if (const auto known = registers_[scope].find(name); known != registers_[scope].end()) {
      return known->second;
    }
    const auto& declared = module_.scopes[scope].register_bits;
    auto declaration = declared.find(name);
    if (declaration == declared.end()) declaration = declared.find(family);
    if (declaration != declared.end()) {
      return registers_[scope][name] = temporary(declaration->second);
    }
  }
  return std::nullopt;
}

Reg Symbols::find(const std::string& name, int scope, int bits) {
  if (const std::optional<Reg> reg = find_register(name, scope)) return *reg;
  if (const auto variable = variables_.find(name); variable != variables_.end()) {
    return constant(variable->second.value, bits, variable->second.is_shared_address);
  }
  if (name == "WARP_SZ") return constant(kLanes, bits);
  const auto special = special_registers().find(name);
  if (special == special_registers().end()) fail("unsupported", "the name ", name);
  kernel_.special_registers.push_back({temporary(bits), special->second});
  return kernel_.special_registers.back().reg;
}

uint32_t Symbols::label(const std::string& name, int scope) const {
  for (; scope >= 0; scope = module_.scopes[scope].parent) {
    const auto& labels = module_.scopes[scope].labels;
    if (const auto found = labels.find(name); found != labels.end()) return found->second;
  }
  fail("unsupported", "no label ", name);
}

std::vector<uint32_t> Symbols::branch_targets(const std::string& name, int scope) const {
  for (int outer = scope; outer >= 0; outer = module_.scopes[outer].parent) {
    const auto& lists = module_.scopes[outer].branch_targets;
    if (const auto found = lists.find(name); found != lists.end()) {
      std::vector<uint32_t> targets;
      for (const std::string& target : found->second) targets.push_back(label(target, scope));
      return targets;
    }
  }
  fail("unsupported", "no branch targets ", name);
}

}  // namespace ptx
