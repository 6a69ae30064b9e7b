// The C interface that the Python package loads. A function that can fail returns a report: null,
// or "rule\nline\nmessage", which stays valid until the thread's next call.
#include <cstring>

#include "launch.h"
#include "tensor_map.h"

namespace {

using namespace ptx;

template <class Action>
const char* report_of(Action action) {
  thread_local std::string report;
  try {
    action();
    return nullptr;
  } catch (const Finding& finding) {
    report = cat(finding.rule, '\n', finding.line, '\n', finding.message);
  } catch (const std::exception& error) {
    report = cat("unsupported\n0\n", error.what());
  }
  return report.c_str();
}

std::vector<uint8_t> lay_out(const Kernel& kernel, const char* const* values, const uint32_t* sizes,
                             size_t count) {
  if (count != kernel.parameters.size()) {
    fail("launch", count, " parameters where the kernel takes ", kernel.parameters.size());
  }
  std::vector<uint8_t> bytes(kernel.parameter_bytes);
  for (size_t i = 0; i < count; ++i) {
    const auto [offset, size] = kernel.parameters[i];
    if (sizes[i] != size) fail("launch", "parameter ", i, " has ", sizes[i], " bytes, not ", size);
    std::memcpy(&bytes[offset], values[i], size);
  }
  return bytes;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* ptx_compile(const char* text, Kernel** kernel) {
  return report_of([&] { *kernel = new Kernel(compile(text)); });
}

void ptx_delete_kernel(Kernel* kernel) { delete kernel; }

// The kernel's name, then a line for each statement: its line in the PTX, a space, and its opcode.
const char* ptx_list_statements(const Kernel* kernel) {
  thread_local std::string list;
  list = kernel->name + '\n';
  for (size_t i = 0; i < kernel->opcodes.size(); ++i) {
    list += std::to_string(kernel->code[kernel->statement_starts[i]].line);
    list += ' ' + kernel->opcodes[i] + '\n';
  }
  return list.c_str();
}

GlobalMemory* ptx_new_memory() { return new GlobalMemory; }

void ptx_add_buffer(GlobalMemory* memory, uint64_t address, uint64_t bytes, Use use) {
  memory->add(address, bytes, use);
}

void ptx_delete_memory(GlobalMemory* memory) { delete memory; }

const char* ptx_encode_tensor_map(char* encoded, uint64_t address, uint32_t element_bytes,
                                  uint32_t swizzle_bytes, uint32_t rank, const uint64_t* sizes,
                                  const uint64_t* stride_bytes, const uint32_t* box) {
  return report_of([&] {
    TensorMap map{TensorMap::kMagic, rank, element_bytes, swizzle_bytes, address};
    for (uint32_t i = 0; i < std::min<uint32_t>(rank, kMaxRank); ++i) {
      map.sizes[i] = sizes[i];
      map.box[i] = box[i];
      if (i > 0) map.stride_bytes[i - 1] = stride_bytes[i - 1];
    }
    map.validate();
    std::memcpy(encoded, &map, sizeof(map));
  });
}

// `waivers` holds rule names with spaces between. The ones that were needed come back likewise.
const char* ptx_launch(const Kernel* kernel, GlobalMemory* memory, const LaunchOptions* options,
                       const char* const* parameters, const uint32_t* parameter_bytes,
                       size_t parameter_count, const char* waivers, const char** used_waivers) {
  thread_local std::string used;
  return report_of([&] {
    std::set<std::string> waived;
    std::istringstream names(waivers);
    for (std::string name; names >> name;) waived.insert(name);
    Contracts contracts(waived);
    Launch(*kernel, *options, lay_out(*kernel, parameters, parameter_bytes, parameter_count),
           *memory, contracts)
        .run();
    used.clear();
    for (const std::string& name : contracts.used_waivers()) used += name + ' ';
    *used_waivers = used.c_str();
  });
}

}  // extern "C"
#pragma GCC visibility pop
