"""The choice that `tune` stores: its file, and the launches that follow it."""

import json
import os
from dataclasses import replace

import pytest
import torch

import b200_attn
from b200_attn._kernels import devices, table, tuning_file
from tests.support.plan import TUNINGS
from tests.support.simulated_gpu import as_in_a_new_process
from tests.support.tensors import qkv

B200 = devices.Gpu("simulated", 100, 4)
BF16 = torch.bfloat16
DEFAULT, PAIRS = "attention_bf16_d128", "attention_bf16_d128_pairs"

user_folder = tuning_file._folder


def read(gpu=B200, dtype=BF16):
    return table.TUNING_NAMES[tuning_file.preferred(gpu, dtype)]


@pytest.fixture
def tuned(simulated_gpu):
    """A B200 on which pairs have won."""
    simulated_gpu.arch = 100
    tuning_file.store(B200, BF16, TUNINGS["pairs"])
    return simulated_gpu


def test_the_file_names_what_it_holds_for(tuned):
    path, build = tuning_file.path(B200, BF16), table.build_digest()
    assert list(path.parent.iterdir()) == [path]
    assert path.name == f"simulated-{build}-bfloat16.json"
    assert json.loads(path.read_text()) == {
        "gpu": "simulated",
        "build": build,
        "dtype": "bfloat16",
        "tuning": "pairs",
    }


@pytest.mark.parametrize(
    ("variable", "folder"), [("/a/b", "/a/b"), ("", "/home/c/.cache"), ("a", "/home/c/.cache")]
)
def test_the_folder_is_the_users_cache(monkeypatch, variable, folder):
    monkeypatch.setenv("HOME", "/home/c")
    monkeypatch.setenv("XDG_CACHE_HOME", variable)
    assert str(user_folder()) == f"{folder}/b200_attn"


def test_a_choice_holds_for_one_model_build_and_dtype(tuned, monkeypatch):
    other = replace(B200, name="NVIDIA B200 MIG 1g.23gb/2")
    assert (read(), read(other), read(dtype=torch.float16)) == ("pairs", "default", "default")
    tuning_file.store(other, BF16, TUNINGS["paced"])
    assert (read(), read(other)) == ("pairs", "paced")
    monkeypatch.setattr(table, "build_digest", lambda: "another")
    assert read() == "default"


@pytest.mark.parametrize(
    "damage",
    [
        *({"more": 2}, {"build": "old"}, {"gpu": "other"}, {"dtype": "float16"}),
        *({"tuning": "single"}, {"tuning": "new"}, {"tuning": 2}, {"tuning": ["pairs"]}),
        *(b"", b"null", b"[]", b'{"gp', b"\xff\xfe\x80", b"[" * 100_000),
    ],
    ids=lambda damage: str(damage)[:30],
)
def test_a_stale_or_damaged_file_means_the_default(tuned, damage):
    path = tuning_file.path(B200, BF16)
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    assert read() == "default"


def test_a_file_in_place_of_the_folder_means_the_default():
    tuning_file._folder().write_text("")
    assert read() == "default"


def test_a_write_that_fails_leaves_the_old_choice(tuned, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        tuning_file.store(B200, BF16, TUNINGS["paced"])
    assert read() == "pairs"
    assert len(list(tuning_file._folder().iterdir())) == 1


@pytest.mark.parametrize(
    ("inputs", "options", "kernel"),
    [
        ({"q_len": 300}, {}, PAIRS),
        ({"q_len": 200}, {}, DEFAULT),
        ({"q_len": 300}, {"is_causal": True}, DEFAULT),
        (
            {"q_len": 300, "kv_len": 130},
            {"attn_mask": torch.ones(1, 130, dtype=torch.bool)},
            f"{DEFAULT}_masked",
        ),
        ({"q_len": 300, "dtype": torch.float16}, {}, "attention_fp16_d128"),
        ({"q_len": 300, "head_dim": 64}, {}, "attention_bf16_d64"),
    ],
)
def test_explain_and_stats_name_the_kernel_that_ran(tuned, monkeypatch, inputs, options, kernel):
    monkeypatch.setenv("B200_ATTN_SELF_CHECK", "0")
    tensors = qkv(**{"kv_len": 9, "head_dim": 128} | inputs)
    assert b200_attn.explain(*tensors, **options).kernel == f"sm_100a/{kernel}"
    for attend in (b200_attn.attention, b200_attn.sdpa) * 2:
        attend(*tensors, **options)
    assert tuned.kernels == [kernel] * 4
    assert b200_attn.stats().kernels == {f"sm_100a/{kernel}": 4}


class Attend(torch.nn.Module):
    def forward(self, query, key, value):
        return b200_attn.attention(query, key, value)


@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_a_graph_follows_the_choice_of_the_process_that_runs_it(tuned, monkeypatch, how):
    monkeypatch.setenv("B200_ATTN_SELF_CHECK", "0")
    torch.compiler.reset()
    tensors = tuple(qkv(1, 1, 300, 9, 128))
    if how == "compiled":
        graph = torch.compile(Attend(), fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(Attend(), tensors).module()
    graph(*tensors)
    tuning_file.store(B200, BF16, TUNINGS["paced"])
    graph(*tensors)
    as_in_a_new_process(monkeypatch)
    graph(*tensors)
    assert tuned.kernels == [PAIRS, PAIRS, f"{DEFAULT}_paced"]


@pytest.mark.parametrize("wrong", [DEFAULT, PAIRS])
def test_both_kernels_that_can_run_are_checked_first(tuned, wrong):
    def spoil(inputs, out, lse):
        if tuned.kernels[-1] == wrong and inputs.scale is not None:  # only where it must rescale
            out.neg_()

    tuned.spoil = spoil
    with pytest.warns(RuntimeWarning, match=f"SELF-CHECK FAILED for sm_100a/{wrong} "):
        b200_attn.attention(*qkv(1, 1, 300, 9, 128))
    assert b200_attn.stats().served == 0
