"""`attention_varlen`: its meaning on both routes, its errors, limits, and the fallback's memory."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from b200_attn import InvalidArgument, _blockwise
from tests.support.memory import watch_memory
from tests.support.offsets import SHORT_LISTS, TOTAL, are_legal_offsets
from tests.support.oracle import assert_rows_close
from tests.support.sparse import check_varlen, pack
from tests.support.tensors import normal

Q_LENS, KV_LENS = [150, 0, 7, 1, 50, 20], [100, 40, 70, 9, 0, 20]


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def sdpa_on_each_sequence(arguments, is_causal):
    """In float64. It shares no code with the oracle, which the simulated launch is."""
    pieces = (
        tensor.double().transpose(0, 1).split(bounds.diff().tolist(), dim=1)
        for tensor, bounds in zip(arguments[:3], (*arguments[3:5], arguments[4]), strict=True)
    )
    outs = []
    for query, key, value in zip(*pieces, strict=True):
        mask = torch.ones(query.size(1), key.size(1), dtype=torch.bool)
        if is_causal:
            mask = mask.tril(key.size(1) - query.size(1))
        outs.append(F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True))
    return torch.cat(outs, dim=1).transpose(0, 1)


def test_the_positional_arguments_are_pytorchs():
    ours, theirs = (
        list(inspect.signature(function).parameters)[:7]
        for function in (b200_attn.attention_varlen, varlen_attn)
    )
    assert ours == theirs


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_it_is_sdpa_on_each_sequence(either_route, kv_heads, is_causal):
    arguments = pack(Q_LENS, KV_LENS, kv_heads=kv_heads)
    out = b200_attn.attention_varlen(*arguments, is_causal=is_causal)
    assert_rows_close(out, sdpa_on_each_sequence(arguments, is_causal))
    assert out.is_contiguous()


def test_the_lse_a_scale_and_other_head_counts_for_key_and_value(either_route):
    arguments = pack(Q_LENS, KV_LENS, heads=6, kv_heads=2)
    arguments = arguments._replace(value=normal(sum(KV_LENS), 3, 64))
    out, lse = b200_attn.attention_varlen(*arguments, scale=-0.3, return_lse=True)
    check_varlen(arguments, out, lse, scale=-0.3)
    assert (lse.shape, lse.is_contiguous()) == ((6, sum(Q_LENS)), True)


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([], []), ([0, 0], [5, 9]), ([5, 9], [0, 0])])
def test_nothing_to_do(either_route, q_lens, kv_lens):
    arguments = pack(q_lens, kv_lens)
    out, lse = b200_attn.attention_varlen(*arguments, return_lse=True)
    assert torch.equal(out, torch.zeros_like(arguments.query))
    assert torch.equal(lse, torch.full((4, sum(q_lens)), -math.inf))


@pytest.mark.parametrize(
    "legal", [(5, 20, 20, 40), (0, 40, 0, 0), (0, 13, 50, -1), (-1, -1, -1, -1)], ids=str
)
def test_offsets_that_skip_rows_or_have_an_unused_tail(either_route, legal):
    good, odd = pack([10, 15, 25], [10, 15, 25]), offsets(*legal)
    for changes in ({"cu_seq_q": odd}, {"cu_seq_k": odd}, {"cu_seq_q": odd, "cu_seq_k": odd}):
        arguments = good._replace(**changes, max_q=1, max_k=1)
        results = b200_attn.attention_varlen(*arguments, is_causal=True, return_lse=True)
        check_varlen(arguments, *results, is_causal=True)


@pytest.mark.parametrize("name", ["cu_seq_q", "cu_seq_k"])
def test_offsets_out_of_order_or_range_are_named_in_an_error(name):
    good = pack([TOTAL], [TOTAL], heads=1)
    for values in SHORT_LISTS:
        zeros = offsets(*[0] * len(values))
        arguments = good._replace(**{"cu_seq_q": zeros, "cu_seq_k": zeros, name: offsets(*values)})
        if are_legal_offsets(values, TOTAL):
            assert b200_attn.attention_varlen(*arguments).isfinite().all()
        else:
            with pytest.raises(InvalidArgument, match=f"{name} must be in order and within"):
                b200_attn.attention_varlen(*arguments)


@pytest.mark.parametrize(("q_lens", "kv_lens", "name"), [([0], [5], "q"), ([5], [0], "k")])
def test_also_where_there_is_nothing_to_launch(either_route, q_lens, kv_lens, name):
    arguments = pack(q_lens, kv_lens)._replace(**{f"cu_seq_{name}": offsets(0, 5)})
    with pytest.raises(InvalidArgument, match=f"cu_seq_{name} must be in order"):
        b200_attn.attention_varlen(*arguments)


def test_in_the_fallback_nan_stays_in_its_sequence():
    arguments = pack([5, 9, 7], [5, 9, 7])
    expected = b200_attn.attention_varlen(*arguments)
    for tensor in (*arguments[:3], expected):
        tensor[5:14] = math.nan
    out = b200_attn.attention_varlen(*arguments)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_the_launch_gets_the_callers_own_memory(simulated_gpu):
    query, key, value = normal(30, 3, 4, 64).unbind(dim=1)
    bounds = offsets(0, -1, 12, -1, 30)[::2]
    arguments = query, key, value, bounds, bounds, 18, 18
    check_varlen(arguments, b200_attn.attention_varlen(*arguments))
    (launch,) = simulated_gpu.launches
    received = launch.query, launch.key, launch.value, launch.cu_seq_q, launch.cu_seq_k
    assert [each.data_ptr() for each in received] == [each.data_ptr() for each in arguments[:5]]
    assert b200_attn.stats().rows[0].shape == "[1,4,30,64] x [1,4,30,64] bfloat16 packed"


def test_autocast(either_route):
    arguments = pack(Q_LENS, KV_LENS)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = b200_attn.attention_varlen(*(x.float() for x in arguments[:3]), *arguments[3:])
    assert out.dtype == torch.bfloat16
    check_varlen(arguments, out)


def test_meta_tensors_give_shapes():
    out, lse = b200_attn.attention_varlen(*pack([5, 9], [7, 3], device="meta"), return_lse=True)
    assert (out.shape, lse.shape) == ((14, 4, 64), (4, 14))


def test_flops_are_counted_within_the_sequences(simulated_gpu):
    with FlopCounterMode(display=False) as counter:
        b200_attn.attention_varlen(*pack([5, 9], [7, 3]))
    assert counter.get_total_flops() == 4 * 4 * (5 * 7 + 9 * 3) * 64


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("query", normal(1, 14, 4, 64), r"must be \[total, heads, head size\]"),
        ("key", normal(10, 3, 64), r"\[10, 3, 64\] must divide those of query \[14, 4, 64\]"),
        ("key", normal(10, 4, 128), r"must have the head size of query \[14, 4, 64\]"),
        ("key", normal(10, 4, 64, dtype=torch.float16), "has dtype torch.float16"),
        ("value", normal(11, 4, 64), r"must have the length of key \[10, 4, 64\]"),
        ("value", normal(10, 4, 64).to_sparse(), "must be a dense tensor"),
        ("cu_seq_q", torch.tensor([0, 5, 14]), r"must be int32 \[sequences \+ 1\]"),
        ("cu_seq_q", offsets(0, 5, 14)[None], r"must be int32 \[sequences \+ 1\]"),
        ("cu_seq_q", offsets(), r"must be int32 \[sequences \+ 1\]"),
        ("cu_seq_k", offsets(0, 10), r"must have the shape of cu_seq_q \[3\]"),
        ("cu_seq_k", offsets(0, 7, 10).to("meta"), "is on device meta"),
    ],
)
def test_a_wrong_argument_is_told_what_was_expected(either_route, name, wrong, message):
    with pytest.raises(InvalidArgument, match=f"{name} .*{message}"):
        b200_attn.attention_varlen(*pack([5, 9], [7, 3])._replace(**{name: wrong}))


def test_a_list_of_offsets_is_a_type_error():
    with pytest.raises(TypeError, match="cu_seq_q must be a tensor, not list"):
        b200_attn.attention_varlen(*pack([5], [5])._replace(cu_seq_q=[0, 5]))


@pytest.mark.parametrize(
    ("total_q", "total_k", "heads", "sequences", "reason"),
    [
        (2**30 + 1, 1, 1, 1, r"more than 2\^30 packed rows"),
        (1, 2**30 + 1, 1, 1, r"more than 2\^30 packed rows"),
        (1, 1, 2**10, 2**20 - 1, r"more than 2\^30 tiles"),
    ],
)
def test_sizes_beyond_the_limits_are_declined(
    simulated_gpu, total_q, total_k, heads, sequences, reason
):
    query, key = (normal(64).expand(total, heads, 64) for total in (total_q, total_k))
    bounds = offsets(0).expand(sequences + 1)
    with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match=reason):
        b200_attn.attention_varlen(query, key, key, bounds, bounds, 0, 0)


def test_gradients_are_sdpas():
    arguments = pack([15, 0, 7, 5], [10, 4, 17, 5], kv_heads=2, head_dim=8, dtype=torch.float64)
    leaves = [tensor.requires_grad_() for tensor in arguments[:3]]
    upstream = torch.randn_like(arguments.query)
    ours = b200_attn.attention_varlen(*arguments, is_causal=True)
    theirs = sdpa_on_each_sequence(arguments, is_causal=True)
    actual, expected = (torch.autograd.grad(out, leaves, upstream) for out in (ours, theirs))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("lengths", [[1000, 24], [128] * 8], ids=["long", "many"])
def test_the_fallback_makes_and_keeps_nothing_quadratic(monkeypatch, lengths):
    monkeypatch.setattr(_blockwise, "_SCORES_PER_BLOCK", 2**14)
    arguments = pack(lengths, lengths, heads=1, head_dim=8, dtype=torch.float32)
    arguments.query.requires_grad_()
    with watch_memory() as memory:
        b200_attn.attention_varlen(*arguments, is_causal=True).sum().backward()
    assert memory.largest_bytes <= 4 * 2**14
    assert memory.saved_bytes <= 4 * arguments.query.nbytes
