#include "bindings/buffers.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>

namespace b200_attn::bindings {
namespace {

// The C shim is used for dtypes and devices, as the C++ enums throw on values newer than 2.10.
int32_t dtype_of(const Tensor& tensor) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

std::pair<int32_t, int32_t> device_of(const Tensor& tensor) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return {type, tensor.get_device_index()};
}

host::ScalarType scalar_type(int32_t dtype) {
  if (dtype == aoti_torch_dtype_bfloat16()) {
    return host::ScalarType::kBf16;
  }
  if (dtype == aoti_torch_dtype_float16()) {
    return host::ScalarType::kFp16;
  }
  if (dtype == aoti_torch_dtype_float32()) {
    return host::ScalarType::kFp32;
  }
  if (dtype == aoti_torch_dtype_int32()) {
    return host::ScalarType::kInt32;
  }
  return dtype == aoti_torch_dtype_bool() ? host::ScalarType::kBool : host::ScalarType::kOther;
}

uint64_t read_only_address(const Tensor& tensor) {
  return reinterpret_cast<uint64_t>(tensor.const_data_ptr());
}

// A tensor of fewer than four dimensions gets leading sizes of 1.
host::TensorInfo describe(const Tensor& tensor) {
  host::TensorInfo info{
      read_only_address(tensor), scalar_type(dtype_of(tensor)), {1, 1, 1, 1}, {0, 0, 0, 0}};
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  std::copy_backward(sizes.begin(), sizes.end(), info.sizes.end());
  std::copy_backward(strides.begin(), strides.end(), info.strides.end());
  return info;
}

struct Ranks {
  int64_t least, most;
};

host::TensorInfo describe_input(const char* name, const Tensor& tensor, Ranks ranks,
                                const Tensor& query) {
  int32_t layout = 0;
  if (!tensor.defined() || aoti_torch_get_layout(tensor.get(), &layout) != AOTI_TORCH_SUCCESS ||
      layout != aoti_torch_layout_strided()) {
    throw std::invalid_argument(std::string(name) + " must be a dense tensor");
  }
  if (const int64_t rank = tensor.dim(); rank < ranks.least || rank > ranks.most) {
    throw std::invalid_argument(
        std::string(name) + " must have " + (ranks.least == ranks.most ? "" : "at most ") +
        std::to_string(ranks.most) + " dimensions, not " + std::to_string(rank));
  }
  if (device_of(tensor) != device_of(query)) {
    throw std::invalid_argument(std::string(name) + " must be on the device of query");
  }
  const host::TensorInfo info = describe(tensor);
  if (info.address == 0 && tensor.numel() != 0) {  // as after a sharding library frees it
    throw std::invalid_argument(std::string(name) + " has no memory behind it");
  }
  return info;
}

template <size_t kRank>
Tensor allocate(const char* what, const std::array<int64_t, kRank>& sizes,
                const std::array<int64_t, kRank>& strides, int32_t dtype, const Tensor& beside) {
  const auto [device_type, device_index] = device_of(beside);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(kRank, sizes.data(), strides.data(), dtype, device_type,
                               device_index, &handle) != AOTI_TORCH_SUCCESS) {
    size_t bytes = aoti_torch_dtype_element_size(dtype);
    for (const int64_t size : sizes) {
      bytes *= static_cast<size_t>(size);
    }
    // The stable ABI drops the exception. Python knows these first words and restores its type.
    throw std::runtime_error("CUDA out of memory. b200_attn tried to allocate " +
                             std::to_string(bytes) + " bytes for " + what + ".");
  }
  return Tensor(handle);
}

// Returns whether it made a copy.
bool make_usable(Tensor& tensor, host::TensorInfo& info) {
  if (host::usable_in_place(info)) {
    return false;
  }
  Tensor copy = allocate("a copy of an input", info.sizes, host::packed_strides(info.sizes),
                         dtype_of(tensor), tensor);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), /*non_blocking=*/0));
  tensor = std::move(copy);
  info = describe(tensor);
  return true;
}

host::PackedOffsets describe_offsets(const Inputs& inputs) {
  if (!inputs.cu_seq_q || !inputs.cu_seq_k || inputs.mask || inputs.block_mask ||
      inputs.query.size(0) != 1) {
    throw std::invalid_argument("cu_seq_q needs cu_seq_k, a batch size of 1, and no masks");
  }
  return {describe_input("cu_seq_q", *inputs.cu_seq_q, {1, 1}, inputs.query),
          describe_input("cu_seq_k", *inputs.cu_seq_k, {1, 1}, inputs.query)};
}

}  // namespace

host::Call checked_call(const Inputs& inputs, const Options& options) {
  const Tensor& query = inputs.query;
  host::Call call{describe_input("query", query, {4, 4}, query),
                  describe_input("key", inputs.key, {4, 4}, query),
                  describe_input("value", inputs.value, {4, 4}, query)};
  call.scale = options.scale;
  call.tuning = static_cast<Tuning>(options.tuning);
  call.precision = static_cast<Precision>(options.precision);
  call.is_pinned = options.is_pinned;
  call.least_density = options.least_density;
  if (options.is_causal) {
    call.causality =
        options.is_lower_right ? host::Causality::kLowerRight : host::Causality::kUpperLeft;
  }
  if (inputs.mask) {
    call.mask = describe_input("attn_mask", *inputs.mask, {0, 4}, query);
  }
  if (inputs.block_mask) {
    call.blocks = {describe_input("block_mask", *inputs.block_mask, {0, 4}, query),
                   options.block_rows, options.block_keys};
  }
  if (inputs.cu_seq_q || inputs.cu_seq_k) {
    call.packed = describe_offsets(inputs);
  }
  host::check_call(call);
  return call;
}

Buffers prepare(Inputs& inputs, host::Call call, bool with_lse, const host::Device& device) {
  const host::Extents sizes = call.query.sizes;
  Buffers buffers{host::choose_kernel(device, call),
                  allocate("the output", sizes, host::output_strides(call.query),
                           dtype_of(inputs.query), inputs.query)};
  if (with_lse) {
    const host::Extents strides = host::packed_strides({sizes[0], sizes[1], sizes[2], 1});
    buffers.lse = allocate<3>("the log-sum-exp", {sizes[0], sizes[1], sizes[2]},
                              {strides[0], strides[1], 1}, aoti_torch_dtype_float32(), buffers.out);
  }
  if (host::is_empty(call)) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(buffers.out.get()));
    if (buffers.lse) {
      torch::stable::fill_(*buffers.lse, -std::numeric_limits<double>::infinity());
    }
    return buffers;
  }

  buffers.copies += make_usable(inputs.query, call.query) ? 1 : 0;
  buffers.copies += make_usable(inputs.key, call.key) ? 1 : 0;
  buffers.copies += make_usable(inputs.value, call.value) ? 1 : 0;
  const host::Plan& plan = buffers.plan.emplace(
      host::make_plan(host::make_problem(call, describe(buffers.out), address_of(buffers.lse)),
                      buffers.choice, device.sm_count));
  if (const size_t bytes = plan.workspace.bytes; bytes != 0) {
    // PyTorch aligns CUDA memory to 512 bytes, which is more than the plan asks.
    buffers.workspace = allocate<1>("scratch memory", {static_cast<int64_t>(bytes)}, {1},
                                    aoti_torch_dtype_uint8(), buffers.out);
  }
  return buffers;
}

uint64_t address_of(const std::optional<Tensor>& tensor) {
  return tensor ? read_only_address(*tensor) : 0;
}

}  // namespace b200_attn::bindings
