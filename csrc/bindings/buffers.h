// The tensors of one call: checked, copied where TMA cannot address them, and allocated. Nothing
// here needs a GPU.
//
// Tensors are handled as Python objects. LibTorch's stable ABI would turn a failed allocation into
// an error code, and print its stack trace even if the program catches the exception.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "host/call.h"
#include "host/plan.h"

namespace b200_attn::bindings {

using Tensor = pybind11::object;  // or None, where it is optional

struct Inputs {
  Tensor query, key, value;
  Tensor mask, block_mask;
  Tensor cu_seq_q, cu_seq_k;  // with them, query, key and value are packed
};

struct Options {
  bool is_causal = false;
  bool is_lower_right = false;  // where the diagonal lies, if there is one
  std::optional<double> scale;
  int64_t block_rows = 0;
  int64_t block_keys = 0;
  int64_t tuning = 0;     // a Tuning
  int64_t precision = 0;  // a Precision
  bool is_pinned = false;
  std::optional<double> least_density;
  std::optional<host::Sol> sol;
};

struct Buffers {
  host::Choice choice;
  Tensor out;
  Tensor lse = pybind11::none();
  Tensor workspace = pybind11::none();
  std::optional<host::Plan> plan = std::nullopt;  // absent if the results are complete
  int64_t copies = 0;                             // of query, key and value
};

// Throws as host::check_call does. The inputs need only a dtype, a shape and strides.
host::Call described_call(const Inputs& inputs, const Options& options);

// The same for real tensors, with their addresses. Replaces in `inputs` any that it must resolve.
host::Call checked_call(Inputs& inputs, const Options& options);

// Replaces in `inputs` the tensors that it copies. They must outlive the launches' enqueueing.
Buffers prepare(Inputs& inputs, host::Call call, bool with_lse, const host::Device& device);

// Throws std::invalid_argument if it is on another kind of device.
int32_t cuda_ordinal(const Tensor& query);

// 0 for None.
uint64_t address_of(const Tensor& tensor);

// A call's last argument, which may be None or left out.
std::optional<host::Sol> sol_in(const pybind11::args& rest);

// Defines a Python function of some `Leading` arguments and then a call's, which _C.pyi lists.
// It returns `body(leading..., inputs, options, with_lse)`.
template <class... Leading, class Body>
void define_for_calls(pybind11::module_& module, const char* name, Body body) {
  module.def(
      name, [body](Leading... leading, Tensor query, Tensor key, Tensor value, Tensor mask,
                   bool is_causal, std::optional<double> scale, bool with_lse, bool is_lower_right,
                   Tensor block_mask, int64_t block_rows, int64_t block_keys, Tensor cu_seq_q,
                   Tensor cu_seq_k, int64_t tuning, int64_t precision, bool is_pinned,
                   std::optional<double> least_density, const pybind11::args& rest) {
        return body(leading...,
                    Inputs{std::move(query), std::move(key), std::move(value), std::move(mask),
                           std::move(block_mask), std::move(cu_seq_q), std::move(cu_seq_k)},
                    Options{is_causal, is_lower_right, scale, block_rows, block_keys, tuning,
                            precision, is_pinned, least_density, sol_in(rest)},
                    with_lse);
      });
}

}  // namespace b200_attn::bindings
