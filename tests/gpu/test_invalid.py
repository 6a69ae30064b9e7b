"""Invalid input raises an error that names the argument. Only bad values end the context."""

import math
import subprocess
import sys

import pytest
import torch

import b200_attn
from tests.support.gpu import ROOT, assert_same_bits, normal, run_and_check

pytestmark = pytest.mark.gpu

# The argument to spoil, and how. A valid call is [2, 4, 5, 64] with a [1, 5] mask.
_INVALID = {
    "5_keys_6_values": ("value", lambda value: value.new_zeros(2, 4, 6, 64)),
    "key_head_size": ("key", lambda key: key.new_zeros(2, 4, 5, 128)),
    "key_batch": ("key", lambda key: key.new_zeros(3, 4, 5, 64)),
    "value_heads": ("value", lambda value: value[:, :3]),
    "no_key_heads": ("key", lambda key: key[:, :0]),
    "query_rank": ("query", lambda query: query[0, 0, 0]),
    "key_dtype": ("key", lambda key: key.half()),
    "value_dtype": ("value", lambda value: value.float()),
    "key_device": ("key", lambda key: key.cpu()),
    "value_device": ("value", lambda value: value.cpu()),
    "mask_device": ("attn_mask", lambda mask: mask.cpu()),
    "mask_integers": ("attn_mask", lambda mask: mask.long()),
    "mask_bytes": ("attn_mask", lambda mask: mask.byte()),
    "mask_other_half_type": ("attn_mask", lambda mask: mask.half()),
    "mask_too_few_keys": ("attn_mask", lambda mask: mask[:, :4]),
    "mask_too_few_rows": ("attn_mask", lambda mask: mask.expand(4, 5)),
    "mask_batch_in_place_of_heads": ("attn_mask", lambda mask: mask.expand(2, 5, 5)),
    "mask_rank": ("attn_mask", lambda mask: mask.expand(3, 2, 4, 5, 5)),
}

# SDPA would take these, so only the op rejects them.
_UNSERVED = {
    "fp32": ("query", lambda query: query.float()),
    "head_size": ("query", lambda query: query[..., :32]),
    "value_head_size": ("value", lambda value: value[..., :32]),
    "gradient": ("attn_mask", lambda mask: mask.float().requires_grad_()),
    "scale": ("scale", lambda scale: math.nan),
}


def assert_rejected(function, argument, spoil):
    valid = normal(2, 4, 5, 5, head_dim=64, attn_mask=torch.ones(1, 5, device="cuda").bool())
    arguments = {name: getattr(valid, name) for name in ("query", "key", "value", "attn_mask")}
    arguments[argument] = spoil(arguments.get(argument))
    with pytest.raises((ValueError, RuntimeError), match=argument) as raised:
        function(**arguments)
    assert not isinstance(raised.value, b200_attn.UnsupportedAttention)
    run_and_check(valid)


@pytest.mark.parametrize("name", _INVALID)
def test_through_the_api(name):
    assert_rejected(b200_attn.attention, *_INVALID[name])


@pytest.mark.parametrize("name", _INVALID | _UNSERVED)
def test_through_the_op(name):
    assert_rejected(torch.ops.b200_attn.attention, *(_INVALID | _UNSERVED)[name])


def test_out_of_memory_is_pytorchs_error_and_prints_nothing(capfd):
    valid = normal(1, 1, 1, 5)
    with pytest.raises(torch.OutOfMemoryError):
        b200_attn.attention(valid.query.expand(1, 4096, 2**20, -1), valid.key, valid.value)  # 1 TiB
    run_and_check(valid)
    assert capfd.readouterr() == ("", "")


def test_with_no_room_for_8_bits_the_call_is_exact(has_eight_bits, capfd):
    arguments = normal(1, 12, 32768, 32768).arguments()
    assert "8bit" in b200_attn.explain(**arguments, precision="8bit").kernel
    exact = b200_attn.attention(**arguments)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1.5 * exact.nbytes  # 8 bits need 2.5 times as much
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        out = b200_attn.attention(**arguments, precision="8bit")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_bits(out, exact)
    assert capfd.readouterr() == ("", "")


_BAD_VALUES = """
import torch, b200_attn
x = torch.zeros(300, 2, 64, dtype=torch.bfloat16, device="cuda")
ints = lambda *values: torch.tensor(values, dtype=torch.int32, device="cuda")
with b200_attn.strict():
    b200_attn.{}
torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("attention_varlen(x, x, x, ints(0, 100, 900), ints(0, 100, 300), 1, 1)", "cu_seq_q"),
        ("attention_varlen(x, x, x, ints(0, 1, 2, 3), ints(0, 200, 100, 300), 1, 1)", "cu_seq_k"),
        ("attention_varlen(x, x[:0], x[:0], ints(0, 300), ints(0, 300), 1, 1)", "cu_seq_k"),
        ("masks.from_indices(ints(7)[None], ints(1), 7)", "indices"),
    ],
    ids=["out of range", "out of order", "no launch", "a block"],
)
def test_a_bad_value_fails_an_assertion_that_names_it(call, name):
    command = sys.executable, "-c", _BAD_VALUES.format(call)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert "device-side assert" in done.stderr
    assert f"Assertion `{name} " in done.stderr + done.stdout, done.stderr
