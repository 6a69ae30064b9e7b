"""Block masks, packed sequences and the lower-right diagonal, as a user calls them."""

import math
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import b200_attn
from b200_attn import masks
from tests.support.cases import VARIANTS
from tests.support.gpu import assert_same_bits, normal
from tests.support.oracle import assert_lse_close, assert_rows_close, check, sample_rows
from tests.support.sparse import check_varlen, coin_blocks, pack, sliding_window

pytestmark = pytest.mark.gpu

Q_LENS, KV_LENS = [300, 0, 77, 1, 50, 515], [200, 40, 700, 129, 0, 515]


def packed(q_lens=Q_LENS, kv_lens=KV_LENS, **options):
    return pack(q_lens, kv_lens, device="cuda", **options)


def with_blocks(inputs, size=(128, 128)):
    return replace(inputs, block_mask=coin_blocks(inputs, size), block_size=size)


@pytest.mark.parametrize("size", [64, 128, 256, (192, 64), (128, 320)], ids=str)
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_block_mask_through_each_function(variant, size):
    dense = normal(2, 3, 700, 900, variant.head_dim, variant.dtype)
    inputs = with_blocks(dense, size if isinstance(size, tuple) else (size, size))
    inputs.block_mask[0, 1, 0] = False  # rows with no keys
    arguments = inputs.arguments() | {"block_size": size}
    explanation = b200_attn.explain(**arguments)
    b200_attn.stats(reset=True)
    out, lse = b200_attn.attention_with_lse(**arguments)
    check(inputs, out, lse)
    assert_same_bits(b200_attn.attention(**arguments), out)
    assert out.stride() == inputs.query.stride()
    assert b200_attn.stats().kernels == {explanation.kernel: 2}
    assert b200_attn.stats().copies == 0


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("shape", [(6, 8), (3, 1, 8), (2, 1, 6, 1), (8,)], ids=str)
def test_a_broadcast_and_strided_block_mask_beside_other_masks(shape, is_causal):
    blocks = (torch.rand(*shape, 3, device="cuda") < 0.7)[..., 1]
    padding = torch.arange(900, device="cuda") < 850
    inputs = normal(2, 3, 700, 900, attn_mask=padding, is_causal=is_causal, block_mask=blocks)
    check(inputs, *b200_attn.attention_with_lse(**inputs.arguments()))


def test_a_wrong_block_mask_is_told_what_was_expected():
    arguments = normal(2, 3, 700, 900).arguments()
    blocks = torch.ones(6, 8, dtype=torch.bool, device="cuda")
    for wrong in (blocks[:, :7], blocks.int()):
        with pytest.raises(b200_attn.InvalidArgument, match=r"broadcast to \[2, 3, 6, 8\]"):
            b200_attn.attention(**arguments, block_mask=wrong)
    with pytest.raises(b200_attn.InvalidArgument, match="block_mask is on device cpu"):
        b200_attn.attention(**arguments, block_mask=blocks.cpu())


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_varlen_with_grouped_heads_and_empty_sequences(variant, is_causal):
    arguments = packed(heads=6, kv_heads=2, head_dim=variant.head_dim, dtype=variant.dtype)
    options = {"is_causal": is_causal, "scale": 0.11}
    b200_attn.stats(reset=True)
    out, lse = b200_attn.attention_varlen(*arguments, **options, return_lse=True)
    check_varlen(arguments, out, lse, **options)
    assert_same_bits(b200_attn.attention_varlen(*arguments, **options), out)
    assert out.is_contiguous()
    assert (b200_attn.stats().served, b200_attn.stats().copies) == (2, 0)


def test_varlen_reads_fused_inputs_and_strided_offsets_in_place():
    arguments = packed(Q_LENS, Q_LENS)
    query, key, value = torch.stack(arguments[:3], dim=1).unbind(dim=1)
    offsets = torch.stack([arguments.cu_seq_q, -arguments.cu_seq_q], dim=1)[:, 0]
    b200_attn.stats(reset=True)
    out = b200_attn.attention_varlen(query, key, value, offsets, offsets, *arguments[-2:])
    check_varlen(arguments, out)
    assert b200_attn.stats().copies == 0


def test_wrong_offsets_are_told_what_was_expected():
    arguments = packed()
    for wrong, message in (
        (arguments.cu_seq_k.long(), r"must be int32 \[sequences \+ 1\]"),
        (arguments.cu_seq_k[1:], r"must have the shape of cu_seq_q \[7\]"),
        (arguments.cu_seq_k.cpu(), "is on device cpu"),
    ):
        with pytest.raises(b200_attn.InvalidArgument, match=f"cu_seq_k .*{message}"):
            b200_attn.attention_varlen(*arguments._replace(cu_seq_k=wrong))


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([], []), ([0, 0], [5, 9]), ([5, 9], [0, 0])])
def test_varlen_with_nothing_to_do(q_lens, kv_lens):
    arguments = packed(q_lens, kv_lens)
    out, lse = b200_attn.attention_varlen(*arguments, return_lse=True)
    assert_same_bits(out, torch.zeros_like(arguments.query))
    assert_same_bits(lse, torch.full((out.size(1), len(out)), -math.inf, device="cuda"))


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_varlen_agrees_with_pytorchs(is_causal):
    arguments = packed([300, 77, 2, 515], [400, 700, 129, 515], head_dim=128)
    window = (-1, 0) if is_causal else (-1, -1)
    theirs, their_lse = varlen_attn(*arguments, return_aux=AuxRequest(lse=True), window_size=window)
    out, lse = b200_attn.attention_varlen(*arguments, is_causal=is_causal, return_lse=True)
    assert_rows_close(out, theirs.double())
    assert_lse_close(lse, their_lse.double())


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_nan_stays_in_its_sequence(variant, is_causal):
    lengths = [200, 70, 1, 300, 130]
    arguments = packed(lengths, lengths, head_dim=variant.head_dim, dtype=variant.dtype)
    options = {"is_causal": is_causal, "return_lse": True}
    clean, clean_lse = b200_attn.attention_varlen(*arguments, **options)
    is_spoilt = torch.cat([torch.full((n,), i % 2 == 1) for i, n in enumerate(lengths)]).cuda()
    for tensor in arguments[:3]:
        tensor[is_spoilt] = math.nan
    out, lse = b200_attn.attention_varlen(*arguments, **options)
    assert out[is_spoilt].isnan().all()
    assert torch.equal(out[~is_spoilt], clean[~is_spoilt])
    assert torch.equal(lse[:, ~is_spoilt], clean_lse[:, ~is_spoilt])


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    "offsets",
    [[0, 400, 0, 0], [0, 130, 500, -1], [-1, -1, -1, -1], [500, 0, 0, 0]],
    ids=str,
)
def test_an_unused_tail_of_offsets_reaches_nothing_outside(offsets, is_causal):
    """Each input lies between NaNs, and the stated maxima are false too."""
    good = packed([100, 150, 250], [100, 150, 250])
    tensors = [F.pad(each, (0, 0, 0, 0, 256, 256), value=math.nan)[256:-256] for each in good[:3]]
    odd = torch.tensor(offsets, dtype=torch.int32, device="cuda")
    for cu_seq_q, cu_seq_k in ((odd, good.cu_seq_k), (good.cu_seq_q, odd), (odd, odd)):
        arguments = *tensors, cu_seq_q, cu_seq_k, 1, 1
        results = b200_attn.attention_varlen(*arguments, is_causal=is_causal, return_lse=True)
        check_varlen(arguments, *results, is_causal=is_causal)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 1000), (1000, 300), (130, 9000)])
def test_causal_lower_right_with_unequal_lengths_is_served(q_len, kv_len):
    inputs = normal(2, 3, q_len, kv_len, is_causal=True, lower_right=True)
    arguments = inputs.query, inputs.key, inputs.value, causal_lower_right(q_len, kv_len)
    b200_attn.stats(reset=True)
    check(inputs, *b200_attn.attention_with_lse(*arguments))
    with b200_attn.patch():
        check(inputs, F.scaled_dot_product_attention(*arguments))
    sparse = with_blocks(inputs)
    check(sparse, b200_attn.attention(*arguments, block_mask=sparse.block_mask))
    assert b200_attn.stats().served == 2  # under a patch, the bias calls a backend's op itself


def attend_both_ways(query, key, value, block_mask, sequences):
    sparse = b200_attn.attention(query, key, value, block_mask=block_mask)
    with_lse = b200_attn.attention_with_lse(query, key, value, None, 0, True, block_mask=block_mask)
    causal = b200_attn.attention_varlen(*sequences, is_causal=True, return_lse=True)
    return sparse, *with_lse, b200_attn.attention_varlen(*sequences), *causal


def both_problems(q_len, kv_len, q_lens, kv_lens):
    inputs = with_blocks(normal(2, 3, q_len, kv_len))
    return inputs.query, inputs.key, inputs.value, inputs.block_mask, tuple(packed(q_lens, kv_lens))


def test_fullgraph_with_dynamic_lengths():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend_both_ways, backend=counter, fullgraph=True, dynamic=True)
    for sizes in (
        (1100, 1300, Q_LENS, KV_LENS),
        (512, 300, [90, 400], [400, 300]),
        (2000, 2000, [129] * 9, [129] * 9),
    ):
        arguments = both_problems(*sizes)
        actual, expected = compiled(*arguments), attend_both_ways(*arguments)
        assert_same_bits(actual, expected)
        assert [each.stride() for each in actual] == [each.stride() for each in expected]
    assert counter.frame_count == 1


@pytest.mark.parametrize("side", [64, 128])
def test_graph_replays_follow_a_routers_lists_and_new_offsets(side):
    inputs, sequences = normal(2, 3, 6 * side - 50, 8 * side - 30), packed()
    scores = torch.rand(2, 3, 6, 8, device="cuda")
    counts = torch.ones(2, 3, 6, dtype=torch.int32, device="cuda")

    def layer():
        blocks = masks.from_indices(scores.topk(5).indices, counts, 8)
        sparse = b200_attn.attention(**inputs.arguments(), block_mask=blocks, block_size=side)
        return blocks, sparse, b200_attn.attention_varlen(*sequences, return_lse=True)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        blocks, sparse, results = layer()
    for q_lens, kv_lens in (([900, 0, 0, 0, 0, 43], [1] * 6), (Q_LENS[::-1], KV_LENS[::-1])):
        scores.uniform_()
        counts.random_(6)
        sequences.cu_seq_q.copy_(torch.tensor([0, *accumulate(q_lens)]))
        sequences.cu_seq_k.copy_(torch.tensor([0, *accumulate(kv_lens)]))
        graph.replay()
        assert torch.equal(blocks.sum(-1), counts.long())
        check(replace(inputs, block_mask=blocks, block_size=(side, side)), sparse)
        check_varlen(sequences, *results)


def test_the_host_never_waits_for_the_gpu():
    arguments = both_problems(1100, 1300, Q_LENS, KV_LENS)
    indices = torch.randint(8, (6, 4), device="cuda")

    def call_everything():
        attend_both_ways(*arguments)
        b200_attn.explain(*arguments[:3], block_mask=arguments[3])
        masks.from_indices(indices, indices[:, 0], 8)

    call_everything()  # loading a kernel may wait
    torch.cuda._sleep(1_000_000_000)
    has_slept = torch.cuda.current_stream().record_event()
    call_everything()
    assert not has_slept.query()


def test_from_flex_means_what_the_mask_mod_does():
    def window(batch, head, row, key):
        return (row // 128 - key // 128).abs() <= head

    sizes = 2, 3, 700, 900
    flex_mask = create_block_mask(window, *sizes, device="cuda")
    inputs = normal(*sizes)
    blocks = {"block_mask": masks.from_flex(flex_mask), "block_size": flex_mask.BLOCK_SIZE}
    out = b200_attn.attention(**inputs.arguments(), **blocks)
    check(replace(inputs, attn_mask=create_mask(window, *sizes, device="cuda")), out)

    causal = create_block_mask(lambda batch, head, row, key: row >= key, *sizes, device="cuda")
    with pytest.raises(b200_attn.InvalidArgument, match="only a part of block"):
        masks.from_flex(causal)


@pytest.mark.parametrize(
    ("latent", "tile"),
    [((6, 24, 32), (2, 8, 8)), ((7, 15, 26), (4, 4, 4)), ((7, 15, 26), (3, 5, 6))],
    ids=str,
)
def test_sliding_tiles(latent, tile):
    window, length = (1, 3, 2), math.prod(latent)
    tiles = masks.sliding_tiles(latent, tile, window, device="cuda")
    inputs = normal(1, 2, length, length, attn_mask=sliding_window(latent, tile, window).cuda())
    tiled = (each[:, :, tiles.order] for each in (inputs.query, inputs.key, inputs.value))
    blocks = {"block_mask": tiles.block_mask, "block_size": tiles.block_size}
    check(inputs, b200_attn.attention(*tiled, tiles.attn_mask, **blocks)[:, :, tiles.inverse])


@pytest.mark.huge
@pytest.mark.filterwarnings("ignore:b200_attn is falling back")
class TestFallback:
    """At a head size that no kernel serves. One bool for each score would take 2.3 GiB or more."""

    LENGTH, LIMIT_BYTES = 65_536, 2**30

    @pytest.fixture
    def strict_mode(self):
        """Overrides the suite's."""

    def within_the_limit(self, function, query):
        """The function's results, after a backward pass too."""
        query.requires_grad_()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        b200_attn.stats(reset=True)
        out, lse = function()
        out.sum().backward()
        assert torch.cuda.max_memory_allocated() - before < self.LIMIT_BYTES
        assert (b200_attn.stats().served, b200_attn.stats().declined) == (0, 1)
        assert query.grad.isfinite().all()
        query.requires_grad_(False)
        return out.detach(), lse.detach()

    def test_block_mask(self):
        inputs = with_blocks(normal(1, 1, self.LENGTH, self.LENGTH, head_dim=32))
        query = inputs.query.contiguous().detach()
        arguments = inputs.arguments() | {"query": query}
        results = self.within_the_limit(lambda: b200_attn.attention_with_lse(**arguments), query)
        check(inputs, *results, rows=sample_rows(self.LENGTH, "cuda"))

    def test_varlen(self):
        lengths = [50_000, 0, self.LENGTH - 50_000]
        arguments = packed(lengths, lengths, heads=1, head_dim=32)
        results = self.within_the_limit(
            lambda: b200_attn.attention_varlen(*arguments, is_causal=True, return_lse=True),
            arguments.query,
        )
        check_varlen(arguments, *results, is_causal=True, rows=sample_rows(self.LENGTH, "cuda"))

    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_varlen_says_that_it_cannot_be_captured(self):
        arguments = packed(head_dim=32)
        with (
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            pytest.raises(RuntimeError, match="reads the offsets on the host"),
        ):
            b200_attn.attention_varlen(*arguments)
