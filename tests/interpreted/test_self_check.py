"""The calls that guard an exact kernel's first use pass, and reach its rare paths."""

from dataclasses import replace

import pytest
import torch

from b200_attn import _C
from b200_attn._kernels import devices, table
from b200_attn._selfcheck import probes
from tests.interpreted.effort import extra_effort
from tests.interpreted.kernels import KERNELS
from tests.interpreted.sampling import run
from tests.interpreted.traps import trap_on_redo, trap_on_rescale, traps
from tests.support.cases.case import BF16, OTHER_TWO, TWO
from tests.support.interpreter import plan_inputs, run_plan
from tests.support.simulated_gpu import launched_inputs


def features_of(kernel):
    (tuning,) = (index for index, name in table.TUNING_NAMES.items() if name == kernel.tuning)
    return table.Features(*kernel.variant, kernel.masking, tuning)


def is_sampled(kernel):
    """Each kind of masking gets both types and both head sizes. An alternative gets bf16.

    Hopper's self-check also runs on a GPU, and so gets one variant.
    """
    if kernel.arch == 90:
        return kernel.tuning == "default" and kernel.variant == TWO[1]
    if kernel.tuning != "default":
        return kernel.variant in BF16
    return kernel.variant in (OTHER_TWO if kernel.masking is table.Masking.MASKED else TWO)


@pytest.mark.parametrize(
    "kernel", [run(each, is_sampled=is_sampled(each)) for each in KERNELS if each.arch != 103]
)
def test_the_self_check_passes_and_reaches_the_rare_paths(monkeypatch, kernel):
    arch, features = kernel.arch, features_of(kernel)
    gpu = {"arch": arch, "sm_count": 12}
    dtype, masking, tuning = features.dtype, features.masking, features.tuning
    gpu_and_tuning = {**gpu, "tuning": table.TUNING_NAMES[tuning]}
    calls, kernels = [], set()

    def interpret(*arguments):
        tuning, eight_bits, pinned, least_density, sol = arguments[-5:]
        assert pinned and not eight_bits and least_density is None
        calls.append(launched_inputs(*arguments))
        call = plan_inputs(calls[-1], **gpu, tuning=table.TUNING_NAMES[tuning], sol=sol)
        assert table.VARIANTS[call.kernel] == features
        kernels.update(each.kernel for each in call.launches)
        run_plan(call, arch=arch)
        return call.out, call.lse, 0, call.kernel

    monkeypatch.setattr(devices, "find_gpu", lambda device: devices.Gpu("interpreted", **gpu))
    monkeypatch.setattr(_C, "forward", interpret)
    results = list(map(probes.run, probes.probes(torch.device("cpu"), features)))
    assert all(result.passed for result in results), results
    if "pairs" in table.TUNING_NAMES[tuning]:
        assert kernels > {"merge_splits"}
    elif masking is table.Masking.NONE:
        assert kernels > {"merge_splits", "list_sequences"}
    elif masking is table.Masking.MASKED:
        assert kernels > {"merge_splits", "bound_scores", "index_tiles", "order_jobs"}
    else:
        assert kernels > {"classify_mask_tiles", "mark_keys", "list_blocks", "order_jobs"}
        assert ("route_blocks" in kernels) == (features.head_dim == 128)

    rescale = next(call for call in calls if call.scale is not None)
    assert traps(rescale, edit=trap_on_redo, **gpu_and_tuning) == (dtype == torch.bfloat16)
    # No redo replaces the first head's result.
    heads = {name: getattr(rescale, name)[:, :1] for name in ("query", "key", "value")}
    first_head = replace(rescale, **heads)
    assert extra_effort(first_head, **gpu_and_tuning).is_only_second_tries
    if arch != 90:
        assert traps(first_head, edit=trap_on_rescale, **gpu_and_tuning)
