// The Python module: facts about the build, the table of kernels, and the launch of a call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "bindings/forward.h"
#include "host/call.h"
#include "host/driver.h"
#include "host/kernels.h"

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

std::string name_of(Tuning tuning) {
  constexpr std::array kNames{
      std::pair{Tuning::kSingle, "single"}, std::pair{Tuning::kPairs, "pairs"},
      std::pair{Tuning::kPaced, "paced"}, std::pair{Tuning::kPolynomial, "polynomial"},
      std::pair{Tuning::kNarrow, "narrow"}};
  std::string joined;
  for (const auto& [one, name] : kNames) {
    if (includes(tuning, one)) {
      joined += (joined.empty() ? "" : "_") + std::string(name);
    }
  }
  return joined.empty() ? "default" : joined;
}

int choose_kernel(int arch, int sm_count, const Inputs& inputs, const Options& options,
                  bool /*with_lse*/) {
  return host::choose_kernel({arch, sm_count}, described_call(inputs, options)).attention->index;
}

py::memoryview cubin_of(const host::Kernel& kernel) {
  return py::memoryview::from_memory(kernel.cubin.data(),
                                     static_cast<py::ssize_t>(kernel.cubin.size()));
}

void define(py::module_& module) {
  module.attr("CUDA_VERSION") = CUDA_VERSION;
  module.attr("MIN_DRIVER_VERSION") = host::kMinDriverVersion;
  module.attr("MAX_SCALE") = host::kMaxScale;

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
  define_for_calls<int, int>(module, "choose_kernel", choose_kernel);
  define_for_calls(module, "forward", forward);
}

}  // namespace
}  // namespace b200_attn::bindings

PYBIND11_MODULE(_C, module) { b200_attn::bindings::define(module); }
