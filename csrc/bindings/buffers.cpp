#include "bindings/buffers.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

namespace b200_attn::bindings {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

// What every call looks up. Making a name anew would take longer than reading the attribute.
struct Torch {
  static py::handle name(const char* text) { return PyUnicode_InternFromString(text); }
  static py::handle find(const char* text) {
    return py::object(py::module_::import("torch").attr(text)).release();
  }

  py::handle dtype = name("dtype"), shape = name("shape"), stride = name("stride"),
             layout = name("layout"), device = name("device"), data_ptr = name("data_ptr"),
             is_neg = name("is_neg"), is_cuda = name("is_cuda"), get_device = name("get_device"),
             new_empty = name("new_empty"), new_empty_strided = name("new_empty_strided");
  py::handle bfloat16 = find("bfloat16"), float16 = find("float16"), float32 = find("float32"),
             int32 = find("int32"), uint8 = find("uint8"), boolean = find("bool"),
             strided = find("strided");
};

const Torch& torch() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> names;
  return names.call_once_and_store_result([] { return Torch{}; }).get_stored();
}

// These two spare a call the temporary objects that pybind11's own ways make.
py::object call_method(const Tensor& tensor, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), name.ptr());
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

void copy_to_end(const py::tuple& values, host::Extents& extents) {
  const size_t count = values.size();
  for (size_t index = 0; index < count; ++index) {
    const py::handle value = PyTuple_GetItem(values.ptr(), static_cast<Py_ssize_t>(index));
    extents[extents.size() - count + index] = value.cast<int64_t>();
  }
}

host::ScalarType scalar_type(const py::object& dtype) {
  if (dtype.is(torch().bfloat16)) {
    return host::ScalarType::kBf16;
  }
  if (dtype.is(torch().float16)) {
    return host::ScalarType::kFp16;
  }
  if (dtype.is(torch().float32)) {
    return host::ScalarType::kFp32;
  }
  if (dtype.is(torch().int32)) {
    return host::ScalarType::kInt32;
  }
  return dtype.is(torch().boolean) ? host::ScalarType::kBool : host::ScalarType::kOther;
}

struct Ranks {
  size_t least, most;
};

// With no address. A tensor of fewer than four dimensions gets leading sizes of 1.
host::TensorInfo describe(const char* name, const Tensor& tensor, Ranks ranks) {
  const py::tuple sizes = tensor.attr(torch().shape);
  const size_t rank = sizes.size();
  if (rank < ranks.least || rank > ranks.most) {
    throw std::invalid_argument(
        std::string(name) + " must have " + (ranks.least == ranks.most ? "" : "at most ") +
        std::to_string(ranks.most) + " dimensions, not " + std::to_string(rank));
  }
  host::TensorInfo info{0, scalar_type(tensor.attr(torch().dtype)), {1, 1, 1, 1}, {0, 0, 0, 0}};
  copy_to_end(sizes, info.sizes);
  copy_to_end(call_method(tensor, torch().stride), info.strides);
  return info;
}

// `describe_each(name, tensor, ranks)` gives a TensorInfo.
template <class CallInputs, class Describe>
host::Call call_of(CallInputs& inputs, const Options& options, Describe describe_each) {
  host::Call call{describe_each("query", inputs.query, {4, 4}),
                  describe_each("key", inputs.key, {4, 4}),
                  describe_each("value", inputs.value, {4, 4})};
  call.scale = options.scale;
  call.tuning = static_cast<Tuning>(options.tuning);
  call.precision = static_cast<Precision>(options.precision);
  call.is_pinned = options.is_pinned;
  call.least_density = options.least_density;
  call.sol = options.sol;
  if (options.is_causal) {
    call.causality =
        options.is_lower_right ? host::Causality::kLowerRight : host::Causality::kUpperLeft;
  }
  if (!inputs.mask.is_none()) {
    call.mask = describe_each("attn_mask", inputs.mask, {0, 4});
  }
  if (!inputs.block_mask.is_none()) {
    call.blocks = {describe_each("block_mask", inputs.block_mask, {0, 4}), options.block_rows,
                   options.block_keys};
  }
  if (!inputs.cu_seq_q.is_none() || !inputs.cu_seq_k.is_none()) {
    if (inputs.cu_seq_q.is_none() || inputs.cu_seq_k.is_none() || call.mask || call.blocks ||
        call.query.sizes.front() != 1) {
      throw std::invalid_argument("cu_seq_q needs cu_seq_k, a batch size of 1, and no masks");
    }
    call.packed = {describe_each("cu_seq_q", inputs.cu_seq_q, {1, 1}),
                   describe_each("cu_seq_k", inputs.cu_seq_k, {1, 1})};
  }
  host::check_call(call);
  return call;
}

py::tuple as_tuple(const host::Extents& values) {
  return py::make_tuple(values[0], values[1], values[2], values[3]);
}

// It has the dtype and the device of `beside`, and gives `info` its address and these strides.
Tensor allocate(host::TensorInfo& info, const host::Extents& strides, const Tensor& beside) {
  Tensor tensor = beside.attr(torch().new_empty_strided)(as_tuple(info.sizes), as_tuple(strides));
  info.address = address_of(tensor);
  info.strides = strides;
  return tensor;
}

// Returns whether it made a copy.
bool make_usable(Tensor& tensor, host::TensorInfo& info) {
  if (host::usable_in_place(info)) {
    return false;
  }
  tensor = allocate(info, host::packed_strides(info.sizes), tensor).attr("copy_")(tensor);
  return true;
}

}  // namespace

host::Call described_call(const Inputs& inputs, const Options& options) {
  return call_of(inputs, options, describe);
}

host::Call checked_call(Inputs& inputs, const Options& options) {
  const py::object device = inputs.query.attr(torch().device);
  return call_of(inputs, options, [&](const char* name, Tensor& tensor, Ranks ranks) {
    if (!torch().strided.is(py::object(tensor.attr(torch().layout)))) {
      throw std::invalid_argument(std::string(name) + " must be a dense tensor");
    }
    if (!device.equal(tensor.attr(torch().device))) {
      throw std::invalid_argument(std::string(name) + " must be on the device of query");
    }
    if (call_method(tensor, torch().is_neg).cast<bool>()) {  // its memory holds the opposite values
      tensor = tensor.attr("resolve_neg")();
    }
    host::TensorInfo info = describe(name, tensor, ranks);
    info.address = address_of(tensor);
    const bool is_empty = std::count(info.sizes.begin(), info.sizes.end(), 0) != 0;
    if (info.address == 0 && !is_empty) {  // as after a sharding library frees it
      throw std::invalid_argument(std::string(name) + " has no memory behind it");
    }
    return info;
  });
}

Buffers prepare(Inputs& inputs, host::Call call, bool with_lse, const host::Device& device) {
  host::TensorInfo out = call.query;
  Buffers buffers{host::choose_kernel(device, call),
                  allocate(out, host::output_strides(call.query), inputs.query)};
  const py::object new_empty = buffers.out.attr(torch().new_empty);
  if (with_lse) {
    const py::tuple rows = py::make_tuple(out.sizes[0], out.sizes[1], out.sizes[2]);
    buffers.lse = new_empty(rows, "dtype"_a = torch().float32);
  }
  if (host::is_empty(call)) {
    buffers.out.attr("zero_")();
    if (with_lse) {
      buffers.lse.attr("fill_")(-std::numeric_limits<double>::infinity());
    }
    return buffers;
  }

  buffers.copies += make_usable(inputs.query, call.query) ? 1 : 0;
  buffers.copies += make_usable(inputs.key, call.key) ? 1 : 0;
  buffers.copies += make_usable(inputs.value, call.value) ? 1 : 0;
  if (call.sol && !call.blocks) {
    const py::tuple sizes = as_tuple(host::routing_sizes(call));
    inputs.block_mask = new_empty(sizes, "dtype"_a = torch().boolean);
    call.blocks = {describe("block_mask", inputs.block_mask, {4, 4}), kBlockUnit, kBlockUnit};
    call.blocks->mask.address = address_of(inputs.block_mask);
  }
  const host::Plan& plan = buffers.plan.emplace(host::make_plan(
      host::make_problem(call, out, address_of(buffers.lse)), buffers.choice, device.sm_count));
  if (const size_t bytes = plan.workspace.bytes(); bytes != 0) {
    // PyTorch aligns CUDA memory to 512 bytes, which is more than the plan asks.
    buffers.workspace = new_empty(bytes, "dtype"_a = torch().uint8);
  }
  return buffers;
}

std::optional<host::Sol> sol_in(const py::args& rest) {
  if (rest.empty() || rest[0].is_none()) {
    return std::nullopt;
  }
  const auto [tau, first, end, run_dense] =
      rest[0].cast<std::tuple<double, int64_t, int64_t, bool>>();
  return host::Sol{tau, first, end, run_dense};
}

int32_t cuda_ordinal(const Tensor& query) {
  if (!query.attr(torch().is_cuda).cast<bool>()) {
    throw std::invalid_argument("query must be on a CUDA device");
  }
  return call_method(query, torch().get_device).cast<int32_t>();
}

uint64_t address_of(const Tensor& tensor) {
  return tensor.is_none() ? 0 : call_method(tensor, torch().data_ptr).cast<uint64_t>();
}

}  // namespace b200_attn::bindings
