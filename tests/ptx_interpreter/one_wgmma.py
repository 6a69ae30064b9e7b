"""A kernel in which each CTA runs one 8-bit wgmma, for the interpreter and for a GPU alike."""

import dataclasses
import struct

import torch

from . import Kernel, Memory

ROWS, DEPTH, THREADS = 64, 32, 128
DTYPES = {
    "s32": torch.int32,
    "f32": torch.float32,
    "s8": torch.int8,
    "u8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}

# Shared memory starts with two 8 x 16 bf16 matrices. A and B follow.
_SEED_BYTES = 256
_A_OFFSET = 1024

_KERNEL = """
.version 8.4
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 shared[];
.visible .entry one_wgmma(.param .u64 images, .param .u64 a, .param .u64 c, .param .u64 d) {{
  .reg .b32 %thread, %tile, %base, %at, %a<4>, %c<{registers}>;
  .reg .b64 %pointer, %source, %start, %descriptor<4>;
  .reg .pred %more;
  mov.u32 %thread, %tid.x;
  mov.u32 %tile, %ctaid.x;
  mov.u32 %base, shared;
  ld.param.u64 %pointer, [images];
  mad.wide.u32 %pointer, %tile, {image_bytes}, %pointer;
  shl.b32 %at, %thread, 2;
copy:
  mad.wide.u32 %source, %at, 1, %pointer;
  ld.global.b32 %a0, [%source];
  add.u32 %a1, %base, %at;
  st.shared.b32 [%a1], %a0;
  add.u32 %at, %at, 512;
  setp.lt.u32 %more, %at, {image_bytes};
  @%more bra copy;
  fence.proxy.async;
  bar.sync 0;

  mad.lo.u32 %thread, %tile, 128, %thread;
  {load_a}
  {load_c}
  bfe.u32 %at, %base, 4, 14;
  cvt.u64.u32 %start, %at;
  {descriptors}
  wgmma.fence.sync.aligned;
  {products}
  wgmma.commit_group.sync.aligned;
  wgmma.wait_group.sync.aligned 0;
  {store_d}
  ret;
}}
"""


def _transfer(template, parameter, count):
    """Lines that move `count` consecutive words of each thread."""
    lines = [
        f"ld.param.u64 %pointer, [{parameter}];",
        f"mad.wide.u32 %pointer, %thread, {4 * count}, %pointer;",
        *(template.format(i=i, address=f"[%pointer+{4 * i}]") for i in range(count)),
    ]
    return "\n  ".join(lines)


def _descriptor(offset, swizzle_bytes, stride_bytes):
    leading_bytes = 16 if swizzle_bytes else 128
    fields = offset // 16 | leading_bytes // 16 << 16 | stride_bytes // 16 << 32
    return fields | _SWIZZLE_CODES[swizzle_bytes] << 62


def _lay_out(matrices, swizzle_bytes):
    """The bytes of K-major operands with rows of 32 bytes, as they lie in shared memory."""
    data = matrices.view(torch.uint8)
    tiles, rows, _ = data.shape
    if swizzle_bytes == 0:
        return data.view(tiles, rows // 8, 8, 2, 16).transpose(2, 3).reshape(tiles, -1)
    padded = torch.nn.functional.pad(data, (0, swizzle_bytes - 32)).view(tiles, -1, 16)
    chunk = torch.arange(padded.shape[1])
    return padded[:, chunk ^ chunk // 8 % (swizzle_bytes // 16)].flatten(1)


def _to_fragments(matrices, run):
    """Thread by thread. A quad shares two rows, of which each thread has runs of `run` elements."""
    split = matrices.view(len(matrices), 4, 2, 8, -1, 4, run)  # warp, half, quad, group, thread
    return split.permute(0, 1, 3, 5, 4, 2, 6).contiguous()


def _from_fragments(fragments):
    return fragments.permute(0, 1, 5, 2, 4, 3, 6).reshape(len(fragments), ROWS, -1)


def interpret(ptx, inputs, out, shared_bytes, **options):
    pointers = [struct.pack("Q", tensor.data_ptr()) for tensor in (*inputs, out)]
    Kernel(ptx).launch(
        Memory(inputs, [out]),
        pointers,
        grid=len(out),
        block=THREADS,
        shared_bytes=shared_bytes,
        **options,
    )


@dataclasses.dataclass(frozen=True)
class Wgmma:
    """If it is `seeded`, a bf16 wgmma whose stride offsets are 0 first replaces the accumulator."""

    types: str  # as in "s32.s8.u8.satfinite"
    columns: int
    a_in_registers: bool = False
    swizzle_bytes: int = 128
    seeded: bool = False

    def __str__(self):
        place = "registers" if self.a_in_registers else "shared"
        seeded = "-seeded" if self.seeded else ""
        return f"{self.types}-n{self.columns}-{place}-swizzle{self.swizzle_bytes}{seeded}"

    @property
    def dtypes(self):
        """Of D, A and B."""
        return [DTYPES[name] for name in self.types.split(".")[:3]]

    @property
    def _row_bytes(self):
        return self.swizzle_bytes or DEPTH

    @property
    def _image_bytes(self):
        used = _A_OFFSET + (ROWS + self.columns) * self._row_bytes
        return -(-used // 512) * 512

    def _products(self):
        start = f"wgmma.mma_async.sync.aligned.m64n{self.columns}"
        d = "{" + ", ".join(f"%c{i}" for i in range(self.columns // 2)) + "}"
        a = "{%a0, %a1, %a2, %a3}" if self.a_in_registers else "%descriptor0"
        signs = ", 1, 1" if self.types.startswith("f32") else ""
        if self.seeded:
            yield f"{start}k16.f32.bf16.bf16 {d}, %descriptor2, %descriptor3, 0, 1, 1, 0, 0;"
            yield "wgmma.fence.sync.aligned;  // between shapes"
        yield f"{start}k32.{self.types} {d}, {a}, %descriptor1, 1{signs};"

    def ptx(self):
        registers = self.columns // 2
        descriptors = [
            _descriptor(_A_OFFSET, self.swizzle_bytes, 8 * self._row_bytes),
            _descriptor(
                _A_OFFSET + ROWS * self._row_bytes, self.swizzle_bytes, 8 * self._row_bytes
            ),
            _descriptor(0, swizzle_bytes=0, stride_bytes=0),
            _descriptor(_SEED_BYTES, swizzle_bytes=0, stride_bytes=0),
        ]
        return _KERNEL.format(
            registers=registers,
            image_bytes=self._image_bytes,
            load_a=_transfer("ld.global.b32 %a{i}, {address};", "a", 4),
            load_c=_transfer("ld.global.b32 %c{i}, {address};", "c", registers),
            store_d=_transfer("st.global.b32 {address}, %c{i};", "d", registers),
            descriptors="\n  ".join(
                f"add.u64 %descriptor{i}, %start, {bits:#x};" for i, bits in enumerate(descriptors)
            ),
            products="\n  ".join(self._products()),
        )

    def run(self, a, b, c, seeds=(), launch=interpret):
        """Returns c + a @ b.mT for a batch of tiles. `seeds` are two batches of 8 x 16 in bf16."""
        images = torch.zeros(len(a), self._image_bytes, dtype=torch.uint8)
        for position, seed in enumerate(seeds):
            images[:, position * _SEED_BYTES :][:, :_SEED_BYTES] = _lay_out(seed, 0)
        operands = torch.cat([_lay_out(x, self.swizzle_bytes) for x in (a, b)], dim=1)
        images[:, _A_OFFSET:][:, : operands.shape[1]] = operands
        inputs = [images, _to_fragments(a.view(torch.uint8), 4), _to_fragments(c, 2)]
        out = torch.empty_like(inputs[-1])
        launch(self.ptx(), inputs, out, self._image_bytes)
        return _from_fragments(out)
