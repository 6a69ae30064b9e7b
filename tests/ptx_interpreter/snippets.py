"""Wraps a few lines of PTX in a kernel, and holds the lines to the claims in their comments.

A snippet must pass as it stands, under each schedule. A comment on a line claims more:

    bar.sync 0;          // needed: race            without the line, that rule is broken
    bar.sync 1, 64;      // 64 -> 96: deadlock      and likewise with this replacement
"""

import re
import struct

import pytest
import torch

from tests.ptx_interpreter import SCHEDULES, Finding, Kernel, Memory, encode_tensor_map

SIDE = 64  # of the bf16 matrices, so that a row is as wide as the 128-byte swizzle
BOX_ROWS = 16

_KERNEL = """
.extern .shared .align 1024 .b8 shared[];
.entry snippet(.param .align 64 .b8 source_map[128], .param .align 64 .b8 target_map[128],
               .param .u64 source_pointer, .param .u64 words_pointer) {
  .reg .b32 thread, warp, rank, tiles, bar, word, %r<16>;
  .reg .b64 source, target, input, out, own_out, %d<8>;
  .reg .b16 %h<4>;
  .reg .pred first, warp0, warp1, rank0, %p<4>;
  mov.u32 thread, %tid.x;
  shr.u32 warp, thread, 5;
  mov.u32 rank, %cluster_ctarank;
  setp.eq.u32 first, thread, 0;
  setp.eq.u32 warp0, warp, 0;
  setp.eq.u32 warp1, warp, 1;
  setp.eq.u32 rank0, rank, 0;
  mov.u32 bar, shared;
  add.u32 word, bar, 128;
  add.u32 tiles, bar, 1024;
  cvta.param.u64 source, source_map;
  cvta.param.u64 target, target_map;
  ld.param.u64 input, [source_pointer];
  ld.param.u64 out, [words_pointer];
  mad.wide.u32 own_out, thread, 4, out;
BODY
}
"""
_WAIT = r"{ .reg .pred p; again: mbarrier.try_wait.parity\1.shared.b64 p, \2; @!p bra again; }"
_CLAIM = re.compile(r"(?:needed|(\S.*?) -> (.*?)): ([a-z0-9-]+)(?:, |$)")


def _plain_layout(matrix):
    return {
        "address": matrix.data_ptr(),
        "sizes": matrix.shape[::-1],
        "stride_bytes": (2 * SIDE,),
        "box": (SIDE, BOX_ROWS),
    }


class Tensors:
    """`source` and `target` have tensor maps. `out` has a word for each thread.

    `map_layout(matrix)` gives arguments of `encode_tensor_map` in place of the usual ones.
    """

    def __init__(self, threads, rows=SIDE, map_layout=None):
        self._map_layout = map_layout or _plain_layout
        self.source = (torch.arange(rows * SIDE).view(rows, SIDE) % 251).bfloat16()
        self.target = torch.empty_like(self.source)
        self.out = torch.empty(threads, dtype=torch.int32)

    def parameters(self):
        maps = [
            encode_tensor_map(**{"element_bytes": 2, **self._map_layout(matrix)}, swizzle_bytes=128)
            for matrix in (self.source, self.target)
        ]
        return [*maps, *(struct.pack("Q", x.data_ptr()) for x in (self.source, self.out))]


def _compile(body, registers=0):
    return Kernel(_KERNEL.replace("BODY", re.sub(r"WAIT(\S*) (.*?);", _WAIT, body)), registers)


def run(
    body,
    *,
    threads=64,
    rows=SIDE,
    registers=0,
    cluster=1,
    grid=None,
    earlier=None,
    map_layout=None,
    **options,
):
    """`WAIT [barrier], parity;` in the body stands for the loop around mbarrier.try_wait.

    `earlier` is the body of a launch of one CTA that comes first.
    """
    tensors = Tensors(threads, rows, map_layout)
    memory = Memory([tensors.source], [tensors.target, tensors.out])
    if earlier is not None:
        _compile(earlier).launch(memory, tensors.parameters(), grid=1, block=threads)
    _compile(body, registers).launch(
        memory,
        tensors.parameters(),
        grid=grid or cluster,
        block=threads,
        cluster=cluster,
        **{"shared_bytes": 48 * 1024, **options},
    )
    return tensors


def rule_broken_by(body, **options):
    with pytest.raises(Finding) as caught:
        run(body, **options)
    return caught.value.rule


def _mutants(body):
    lines = body.splitlines()
    for number, line in enumerate(lines):
        code, _, comment = line.partition("// ")
        claims = _CLAIM.findall(comment)
        assert claims or not comment, f"no claim in {line!r}"
        for old, new, rule in claims:
            assert old in code
            changed = code.replace(old, new, 1) if old else ""
            yield "\n".join([*lines[:number], changed, *lines[number + 1 :]]), line.strip(), rule


def check_claims(body, **options):
    """Returns the tensors of the snippet as it stands."""
    for schedule in SCHEDULES:
        tensors = run(body, schedule=schedule, **options)
    for mutant, line, rule in _mutants(body):
        findings = []
        for schedule in SCHEDULES:
            try:
                run(mutant, schedule=schedule, **options)
            except Finding as finding:
                findings.append(finding)
        report = "\n".join([line, *map(str, findings)])
        assert len(findings) == len(SCHEDULES), f"a schedule missed it: {report}"
        # The order of events decides which consequence of a mistake comes to light first.
        assert rule in {finding.rule for finding in findings}, report
    return tensors
