"""The shared cases on each alternative kernel that this GPU has, as if `tune` had chosen it."""

import pytest
import torch

import b200_attn
from b200_attn._kernels import devices, table, tuning_file
from b200_attn._selfcheck import admission
from tests.gpu import test_cases
from tests.support.cases import MOSTLY_UNMASKED, Tag
from tests.support.simulated_gpu import as_in_a_new_process

pytestmark = pytest.mark.gpu

_GPU = devices.find_gpu(torch.device("cuda", 0))
_ARCH = table.ARCHITECTURES[0] if isinstance(_GPU, str) else _GPU.arch  # with none, they all skip

_TRIALS = [
    pytest.param(index, case, id=f"{table.TUNING_NAMES[variant.tuning]}-{case.name}")
    for index, variant in table.variants_of(_ARCH).items()
    for case in MOSTLY_UNMASKED
    if variant.tuning not in (table.DEFAULT, table.NARROW)  # test_cases.py runs those
    and case.variant == variant[:2]
    and "mask" not in case.name
    and Tag.HUGE_STORAGE not in case.tags
]


@pytest.mark.parametrize(("index", "case"), _TRIALS)
def test_alone_and_in_several_waves(index, case, monkeypatch):
    tuning = table.VARIANTS[index].tuning
    as_in_a_new_process(monkeypatch)
    monkeypatch.setenv(admission.SWITCH, "0")  # it would run again for each case
    monkeypatch.setattr(tuning_file, "preferred", lambda gpu, dtype: tuning)
    test_cases.test_alone(case)
    if Tag.COPY not in case.tags:
        test_cases.test_in_several_waves(case)

    inputs = case.build("cuda")
    block_rows = 0 if inputs.block_mask is None else inputs.block_size[0]
    needs = *case.variant, inputs.attn_mask is not None, block_rows
    causal_or_packed = inputs.is_causal or inputs.cu_seq_q is not None
    kernel = table.choose(_ARCH, needs, tuning, causal_or_packed, inputs.query.size(2))
    assert set(b200_attn.stats().kernels) == {table.name(kernel)}
