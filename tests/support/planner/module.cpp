// The Python module tests.support._planner: the launch plan of a described call, with no GPU.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "bindings/buffers.h"
#include "host/call.h"
#include "host/plan.h"
#include "host/tensor_maps.h"

namespace b200_attn::bindings {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

// Stands in for the driver. With every bit set, a map shows which ones were cleared afterwards.
template <class... Arguments>
CUresult encode_as_ones(CUtensorMap* map, Arguments...) {
  std::memset(map, 0xff, sizeof(*map));
  return CUDA_SUCCESS;
}

py::dict to_dict(const host::TensorMapArgs& map) {
  return py::dict("param_offset"_a = map.param_offset, "element_bytes"_a = map.element_bytes,
                  "address"_a = map.address, "sizes"_a = map.sizes,
                  "stride_bytes"_a = map.stride_bytes, "box"_a = map.box);
}

py::dict to_dict(host::Launch launch) {
  host::encode_tensor_maps(launch, encode_as_ones);
  py::list maps;
  for (const host::TensorMapArgs& map : launch.tensor_maps) {
    maps.append(to_dict(map));
  }
  const py::bytes params(reinterpret_cast<const char*>(launch.params.data()), launch.params.size());
  return py::dict("kernel"_a = launch.kernel->name, "grid"_a = launch.grid,
                  "block"_a = launch.threads, "cluster"_a = launch.cluster,
                  "shared_bytes"_a = launch.kernel->geometry.shared_bytes, "params"_a = params,
                  "tensor_maps"_a = maps);
}

// Returns the launches and the size of the workspace. No address is followed.
py::tuple plan(const host::Call& call, const host::TensorInfo& out, uint64_t lse_address,
               uint64_t workspace_address, int arch, int sm_count) {
  host::check_call(call);
  py::list launches;
  if (host::is_empty(call)) {
    return py::make_tuple(launches, 0);
  }
  const host::Plan plan = host::make_plan(host::make_problem(call, out, lse_address),
                                          host::choose_kernel({arch, sm_count}, call), sm_count);
  for (const host::Launch& launch : host::launches_of(plan, workspace_address)) {
    launches.append(to_dict(launch));
  }
  return py::make_tuple(launches, plan.workspace.bytes());
}

// All that `forward` does short of launching, on any device. Returns the query, key and value that
// the kernels would read, then the output, log-sum-exp and workspace, the number of copies, and the
// attention kernel's index.
py::tuple dry_run(int arch, int sm_count, Inputs inputs, const Options& options, bool with_lse) {
  const host::Call call = checked_call(inputs, options);
  const Buffers buffers = prepare(inputs, call, with_lse, {arch, sm_count});
  return py::make_tuple(inputs.query, inputs.key, inputs.value, buffers.out, buffers.lse,
                        buffers.workspace, buffers.copies, buffers.choice.attention->index);
}

void define(py::module_& module) {
  module.attr("MAX_LENGTH") = kMaxLength;
  module.attr("WINDOW_ROWS") = kWindowRows;
  py::enum_<host::ScalarType>(module, "ScalarType")
      .value("BOOL", host::ScalarType::kBool)
      .value("BF16", host::ScalarType::kBf16)
      .value("FP16", host::ScalarType::kFp16)
      .value("FP32", host::ScalarType::kFp32)
      .value("INT32", host::ScalarType::kInt32);
  py::enum_<host::Causality>(module, "Causality")
      .value("NONE", host::Causality::kNone)
      .value("UPPER_LEFT", host::Causality::kUpperLeft)
      .value("LOWER_RIGHT", host::Causality::kLowerRight);
  py::enum_<Tuning>(module, "Tuning");
  py::enum_<Precision>(module, "Precision");
  py::class_<host::TensorInfo>(module, "TensorInfo")
      .def(py::init<uint64_t, host::ScalarType, host::Extents, host::Extents>());
  py::class_<host::BlockMask>(module, "BlockMask")
      .def(py::init<host::TensorInfo, int64_t, int64_t>());
  py::class_<host::PackedOffsets>(module, "PackedOffsets")
      .def(py::init<host::TensorInfo, host::TensorInfo>());
  py::class_<host::Sol>(module, "Sol").def(py::init<double, int64_t, int64_t, bool>());
  py::class_<host::Call>(module, "Call")
      .def(py::init<host::TensorInfo, host::TensorInfo, host::TensorInfo,
                    std::optional<host::TensorInfo>, host::Causality, std::optional<double>,
                    std::optional<host::BlockMask>, std::optional<host::PackedOffsets>, Tuning,
                    Precision, bool, std::optional<double>, std::optional<host::Sol>>());
  module.def("plan", &plan);
  define_for_calls<int, int>(module, "dry_run", dry_run);
}

}  // namespace
}  // namespace b200_attn::bindings

PYBIND11_MODULE(_planner, module) { b200_attn::bindings::define(module); }
