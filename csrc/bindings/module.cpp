// The Python module: facts about the build, the table of kernels, and the forks' tallies. It
// handles no tensors. Importing it also registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "host/call.h"
#include "host/driver.h"
#include "host/kernels.h"
#include "host/launch.h"

namespace b200_attn::bindings {
namespace {

namespace py = pybind11;

// With no default, so that a new DataType fails to compile here.
std::string_view name_of(DataType dtype) {
  switch (dtype) {
    case DataType::kBf16:
      return "bf16";
    case DataType::kFp16:
      return "fp16";
    case DataType::kInt8:
      return "int8";
    case DataType::kE4m3:
      return "e4m3";
  }
  throw std::logic_error("b200_attn: not a DataType");
}

std::string_view name_of(Tuning tuning) {
  switch (tuning) {
    case Tuning::kDefault:
      return "default";
    case Tuning::kSingle:
      return "single";
    case Tuning::kPairs:
      return "pairs";
    case Tuning::kSleep:
      return "sleep";
    case Tuning::kPolynomial:
      return "polynomial";
    case Tuning::kNarrow:
      return "narrow";
  }
  throw std::logic_error("b200_attn: not a Tuning");
}

DataType data_type_named(const std::string& name) {
  for (const host::Kernel& kernel : host::kernels()) {
    if (kernel.features && name_of(kernel.features->dtype) == name) {
      return kernel.features->dtype;
    }
  }
  throw std::invalid_argument("no kernel takes the dtype " + name);
}

// The SM count, the heads in the whole batch, the number of keys, and the size of a group.
using Workload = std::tuple<int, int64_t, int64_t, int64_t>;

host::Kernel choose_kernel(int arch, const std::string& dtype, int head_dim, bool masked,
                           int64_t block_rows, int tuning, bool causal_or_packed, int64_t q_len,
                           const std::optional<Workload>& workload, int precision) {
  host::Demand demand{data_type_named(dtype),      head_dim,         masked, block_rows,
                      static_cast<Tuning>(tuning), causal_or_packed, q_len};
  if (workload) {
    const auto [sm_count, heads, kv_len, group] = *workload;
    demand.workload = {sm_count, heads, kv_len, group};
  }
  demand.precision = static_cast<Precision>(precision);
  return *host::choose_kernel(arch, demand).attention;
}

int precision_for(int wanted, bool mask_is_bool, bool mask_varies_by_row, bool mask_varies_by_head,
                  bool is_grouped, double scale) {
  const host::MaskKind mask{mask_is_bool, mask_varies_by_row, mask_varies_by_head};
  return static_cast<int>(
      host::precision_for(static_cast<Precision>(wanted), mask, is_grouped, scale));
}

std::vector<std::pair<uint64_t, uint64_t>> read_tallies(int ordinal) {
  host::Gpu& gpu = host::Gpu::get(ordinal);
  gpu.make_current();
  std::vector<std::pair<uint64_t, uint64_t>> pairs;
  for (const Tally& tally : gpu.read_tallies()) {
    pairs.emplace_back(tally.eight_bit, tally.exact);
  }
  return pairs;
}

py::memoryview cubin_of(const host::Kernel& kernel) {
  return py::memoryview::from_memory(kernel.cubin.data(),
                                     static_cast<py::ssize_t>(kernel.cubin.size()));
}

void define(py::module_& module) {
  module.attr("CUDA_VERSION") = CUDA_VERSION;
  module.attr("MIN_DRIVER_VERSION") = host::kMinDriverVersion;
  module.attr("MAX_LENGTH") = kMaxLength;
  module.attr("MAX_PACKED_LENGTH") = kWindowRows;
  module.attr("MAX_QUERY_TILES") = host::kMaxQueryTiles;
  module.attr("MAX_BLOCK_SIZE") = host::kMaxBlockSize;
  module.attr("MAX_SCALE") = host::kMaxScale;
  module.attr("TALLIES") = kTallies;

  py::class_<host::Features>(module, "Features")
      .def_property_readonly("dtype", [](const host::Features& of) { return name_of(of.dtype); })
      .def_readonly("head_dim", &host::Features::head_dim)
      .def_property_readonly("masked",
                             [](const host::Features& of) { return of.masking != Masking::kNone; })
      .def_property_readonly(
          "sparse", [](const host::Features& of) { return of.masking == Masking::kSparse; })
      .def_property_readonly(
          "precision", [](const host::Features& of) { return static_cast<int>(of.precision); })
      .def_property_readonly("tuning",
                             [](const host::Features& of) { return static_cast<int>(of.tuning); })
      .def_property_readonly("tuning_name",
                             [](const host::Features& of) { return name_of(of.tuning); });
  py::class_<host::Kernel>(module, "Kernel")
      .def_readonly("index", &host::Kernel::index)
      .def_readonly("arch", &host::Kernel::arch)
      .def_readonly("name", &host::Kernel::name)
      .def_readonly("features", &host::Kernel::features)
      .def_property_readonly("cubin", &cubin_of);

  module.def("driver_version", &host::driver_version);
  module.def("kernels", &host::kernels);
  module.def("choose_kernel", &choose_kernel, py::arg("arch"), py::arg("dtype"),
             py::arg("head_dim"), py::arg("masked"), py::arg("block_rows") = 0,
             py::arg("tuning") = 0, py::arg("causal_or_packed") = false, py::arg("q_len") = 0,
             py::arg("workload") = py::none(), py::arg("precision") = 0);
  module.def("read_tallies", &read_tallies);
  module.def("precision_for", &precision_for, py::arg("wanted"), py::arg("mask_is_bool") = true,
             py::arg("mask_varies_by_row") = false, py::arg("mask_varies_by_head") = false,
             py::arg("is_grouped") = false, py::arg("scale") = 1.0);
}

}  // namespace
}  // namespace b200_attn::bindings

PYBIND11_MODULE(_C, module) { b200_attn::bindings::define(module); }
