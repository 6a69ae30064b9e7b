"""The driver accepts the tensor maps of the Blackwell plan, and they move the right bytes.

Hopper's TMA takes the same maps, so this much of that kernel can be tested without a B200.
"""

import ctypes
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.probes import compile_probe, pointer
from tests.support.cases import Tag, layouts, packed
from tests.support.oracle import sequence_spans
from tests.support.plan import WINDOW_ROWS
from tests.support.plan import plan as make_plan

pytestmark = pytest.mark.gpu

_PANEL_COLS = 64
_CHUNK_COLS = 8  # the swizzle permutes 16-byte chunks


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    return compile_probe("tensor_map", folder, torch.cuda.get_device_capability())


def move_boxes(probe, tensor_map, shape, images, store, start):
    """Loads every box of a tensor of this shape into `images`, or stores it from there.

    The tensor begins at the map's coordinates `start`: wrap, batch, head, row and feature.
    """
    assert (tensor_map.box[0], *tensor_map.box[2:]) == (_PANEL_COLS, 1, 1, 1)
    assert tensor_map.element_bytes == 2
    steps, shape = tensor_map.box[::-1], (1, *shape)
    ranges = (range(at, at + n, step) for at, n, step in zip(start, shape, steps, strict=True))
    corners = [each[::-1] for each in itertools.product(*ranges)]
    origins = torch.tensor(corners, dtype=torch.int32, device="cuda")
    status = probe.move_boxes(
        ctypes.c_void_p(tensor_map.address),
        (ctypes.c_uint64 * 5)(*tensor_map.sizes),
        (ctypes.c_uint64 * 4)(*tensor_map.stride_bytes),
        (ctypes.c_uint32 * 5)(*tensor_map.box),
        pointer(origins),
        len(origins),
        pointer(images),
        ctypes.c_bool(store),
    )
    assert status == 0, f"CUDA error {status} for {tensor_map}"


def swizzled_boxes(tensor, box_rows, filler):
    """[batch, head, block of rows, panel, row, chunk, column], with `filler` past the last row."""
    padded = F.pad(tensor, (0, 0, 0, -tensor.size(2) % box_rows), value=filler)
    chunks = _PANEL_COLS // _CHUNK_COLS
    boxes = padded.unflatten(3, (-1, chunks, _CHUNK_COLS)).unflatten(2, (-1, box_rows))
    rows = torch.arange(box_rows, device=tensor.device).unsqueeze(-1)
    swizzle = torch.arange(chunks, device=tensor.device) ^ (rows % chunks)
    return boxes.transpose(3, 4)[..., rows, swizzle, :].contiguous()


def views(inputs, tensor, side):
    """Each part of the tensor that the kernel addresses, and where that starts in the map.

    `side` is 0 for queries and 1 for keys. A packed sequence is the end of a window.
    """
    if inputs.cu_seq_q is None:
        yield tensor, (0, 0, 0, 0, 0)
        return
    for span in (each[side] for each in sequence_spans(inputs)):
        if (length := span.stop - span.start) > 0:
            yield tensor[:, :, span], (WINDOW_ROWS, span.stop, 0, WINDOW_ROWS - length, 0)


def check_maps(probe, inputs):
    plan = make_plan(*inputs.op_arguments(), arch=100, sm_count=148)
    (launch,) = (each for each in plan.launches if each.kernel.startswith("attention"))
    *input_maps, out_map = sorted(launch.tensor_maps, key=lambda each: each.param_offset)

    tensors = plan.query, plan.key, plan.value
    for tensor, tensor_map, side in zip(tensors, input_maps, (0, 1, 1), strict=True):
        for view, start in views(inputs, tensor, side):
            expected = swizzled_boxes(view, tensor_map.box[1], filler=0)
            images = torch.full_like(expected, math.nan)
            move_boxes(probe, tensor_map, view.shape, images, store=False, start=start)
            assert torch.equal(images, expected), tensor_map

    for view, start in views(inputs, plan.out, side=0):
        plan.out.zero_()
        expected = torch.randn_like(view)
        images = swizzled_boxes(expected, out_map.box[1], filler=math.nan)
        move_boxes(probe, out_map, view.shape, images, store=True, start=start)
        assert torch.equal(view, expected), out_map
        view.zero_()
        assert not plan.out.any(), f"{out_map} wrote outside its rows"


_PACKED = ("packed", "packed_tile_edges", "packed_one_token", "packed_fused_qkv")


# One test for all the layouts, so that only one worker builds the probe.
@pytest.mark.huge
def test_every_layout(probe):
    windows = [case for case in packed.CASES if case.name.rpartition("-")[0] in _PACKED]
    for case in layouts.CASES + windows:
        if Tag.COPY not in case.tags:
            print(case)  # shown on a failure
            check_maps(probe, case.build("cuda"))
