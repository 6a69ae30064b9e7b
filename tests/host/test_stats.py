import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import b200_attn
from b200_attn import _stats
from tests.support.tensors import misaligned, normal, qkv


def test_counts_and_prints_a_table(simulated_gpu):
    query, key, value = qkv(1, 2, 9, 11, head_dim=128)
    b200_attn.attention(*qkv(head_dim=8, dtype=torch.float32), is_causal=True)
    b200_attn.attention(query, key, value, torch.zeros(11))
    b200_attn.attention(query, key, value)
    b200_attn.attention_with_lse(query, misaligned(key), value)

    stats = b200_attn.stats()
    assert (stats.served, stats.declined, stats.copies) == (3, 1, 1)
    assert stats.kernels == {
        "sm_90a/attention_bf16_d128": 2,
        "sm_90a/attention_bf16_d128_masked": 1,
    }
    assert [" ".join(line.split()) for line in str(stats).splitlines()] == [
        "b200_attn: 3 served, 1 declined, 1 copies of q, k or v",
        "query x key served declined copies kernel or reason",
        "[1,2,9,128] x [1,2,11,128] bfloat16 2 0 1 sm_90a/attention_bf16_d128",
        "[1,2,9,128] x [1,2,11,128] bfloat16 masked 1 0 0 sm_90a/attention_bf16_d128_masked",
        "[1,2,9,8] x [1,2,9,8] float32 causal 0 1 0 "
        "the dtype is torch.float32, not bfloat16 or float16",
        "The kernels did 99.2% of attention's arithmetic.",
    ]


def test_the_share_goes_by_arithmetic_and_not_by_calls(simulated_gpu):
    assert b200_attn.stats().served_share is None
    b200_attn.attention(*qkv(1, 2, 100, 900))
    for _ in range(2):
        b200_attn.attention(*qkv(1, 2, 100, 50, dtype=torch.float32))
    _stats.count(None, "traced")
    assert b200_attn.stats().served_share == 0.9
    assert "90.0% of attention's arithmetic, apart from 1 calls" in str(b200_attn.stats(reset=True))

    offsets = torch.tensor([0, 50, 100], dtype=torch.int32)
    b200_attn.attention_varlen(*normal(3, 100, 2, 64), offsets, offsets, 50, 50)
    b200_attn.attention(*qkv(1, 2, 100, 900), is_causal=True)
    assert [row.flops for row in b200_attn.stats().rows] == [4 * 2 * 5000 * 64] * 2


def test_reset_returns_the_last_counts_and_snapshots_do_not_change():
    b200_attn.attention(*qkv())
    snapshot = b200_attn.stats(reset=True)
    assert b200_attn.stats().rows == ()
    b200_attn.attention(*qkv())
    assert snapshot.declined == 1


def test_ever_new_shapes_do_not_grow_the_table(simulated_gpu, monkeypatch):
    monkeypatch.setattr(_stats, "_MAX_ROWS", 3)
    for length in range(1, 11):
        b200_attn.attention(*qkv(q_len=length, head_dim=128))
    stats = b200_attn.stats()
    assert stats.kernels == {"sm_90a/attention_bf16_d128": 10}
    assert len(stats.rows) == 4
    assert (stats.rows[0].shape, stats.rows[0].calls) == ("(other)", 7)


def test_no_count_is_lost_between_threads():
    """One thread is held between its reading of a count and its writing, and another counts."""
    has_read = threading.Event()

    class Slow(int):
        def __radd__(self, count):
            has_read.set()
            time.sleep(0.05)
            return count + int(self)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(_stats.count, None, "a reason", Slow(1))
        has_read.wait()
        _stats.count(None, "a reason", 1)
    (row,) = b200_attn.stats().rows
    assert (row.calls, row.copies) == (2, 2)


def test_it_points_to_troubleshooting_until_the_kernels_do_most_of_the_work(simulated_gpu):
    assert "No call has been counted. docs/troubleshooting.md" in str(b200_attn.stats())
    b200_attn.attention(*qkv(1, 2, 9, 11, dtype=torch.float32))
    assert str(b200_attn.stats()).endswith("troubleshooting.md says what to do about each reason.")
    b200_attn.attention(*qkv(1, 2, 90, 11))
    assert "troubleshooting" not in str(b200_attn.stats())
