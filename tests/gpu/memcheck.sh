#!/usr/bin/env bash
# Runs the tests marked `memcheck` under compute-sanitizer. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

# With an allocation for each tensor, an overrun cannot hide in the allocator's pool.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

# Only our kernels are instrumented. API errors are left out, since libraries probe with them.
kernels=(--kernel-name kns=attention_)
for helper in $(sed -n 's/^HELPER(.*, *\(.*\))$/\1/p' csrc/variants.def); do
  kernels+=(--kernel-name "kns=$helper")
done
exec compute-sanitizer --tool memcheck --error-exitcode 1 --padding 256 --print-limit 20 \
  --report-api-errors no "${kernels[@]}" \
  "${PYTHON:-python}" -m pytest -q -m memcheck tests/gpu/test_{cases,eight_bit,duals,sol}.py "$@"
