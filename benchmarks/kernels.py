"""Single calls with no block mask, beside SDPA and the libraries that are installed."""

import math
import statistics
import timeit
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, varlen

import b200_attn
from b200_attn._cli import peers
from b200_attn._kernels import devices
from b200_attn._selfcheck import errors
from benchmarks import harness
from benchmarks.harness import EIGHT_BIT, EXACT, LONG_TURN_MS, MIB, OURS, SDPA, Call, Run
from benchmarks.shapes import HUGE_VALUES, WAN, Shape
from tests.support import activations, eight_bit_inputs, gpu, oracle
from tests.support.oracle import Inputs

IN_THE_MEAN = {
    "FA4 paper, 4K": Shape(8, 16, 4096, 4096),
    "FA4 paper, 8K": Shape(4, 16, 8192, 8192),
    "FA4 paper, 16K": Shape(2, 16, 16_384, 16_384),
    "Wan 1.3B, 480p": WAN,
    "Wan 14B, 720p, 1 of 8 ranks": Shape(1, 5, 75_600, 75_600),
    "LTX-2": Shape(1, 32, 6144, 6144),
    "Flux": Shape(1, 24, 4608, 4608),
    "Wan 14B cross-attention": Shape(1, 40, 75_600, 512),
    "CogVideoX 5B": Shape(2, 48, 17_776, 17_776, 64),
    "Causal, 8K": Shape(4, 16, 8192, 8192, causal=True),
    "Short": Shape(32, 16, 1024, 1024),
}
# Wan 1.3B making a few latent frames at a time, with all 21 in its cache.
STREAMING = {
    "Streaming, 3 frames": replace(WAN, q_len=4680),
    "Streaming, 1 frame": replace(WAN, q_len=1560),
}
LONG = ("FA4 paper, 16K", "Wan 1.3B, 480p", "Wan 14B, 720p, 1 of 8 ranks")

_PLAIN = Shape(1, 16, 16_384, 16_384)
OTHER_INPUTS = {
    "fp16": replace(_PLAIN, dtype=torch.float16),
    "1% padding, as a bool mask of keys": replace(_PLAIN, mask="keys, bool", kept=0.99),
    "1% padding, as an L x L bool mask": replace(_PLAIN, mask="dense padding, bool", kept=0.99),
    "An L x L bias": replace(_PLAIN, mask="bias"),
    "LTX-2's text, 90% padded with -10000": Shape(2, 32, 6144, 1024, mask="keys, -10000", kept=0.1),
    "Peaked rows: q x 3": replace(_PLAIN, scores="q x 3"),
    "Wide scores: q x 30": replace(_PLAIN, scores="q x 30"),
    "An attention sink of 90 nats": replace(_PLAIN, scores="sink"),
    "Values of 1e37: all is computed twice": replace(_PLAIN, scores=HUGE_VALUES),
}
PACKED = {
    "Packed: 34,721 and 215 tokens": (34_721, 215),
    "Packed: 64 of 100 to 1,990 tokens": range(100, 2000, 30),
}
_SMALL = Shape(1, 16, 2048, 1024)  # among the smallest that a patch serves
SMALL_CALLS = {
    "Served": _SMALL,
    "Served, with a mask of keys": replace(_SMALL, mask="keys, bool", kept=0.98),
    "Declined": replace(_SMALL, head_dim=72),
}
_FP8 = torch.float8_e4m3fn


def sdpa_tflops(run: Run) -> float:
    """It shows a GPU that is throttled or shared, with no kernel of ours involved."""
    ms = run.race({SDPA: harness.sdpa(run.inputs(WAN))}, LONG_TURN_MS)[SDPA]
    return run.fit(WAN).flops / ms / 1e9


def dense(run: Run) -> None:
    for label, shape in (IN_THE_MEAN | STREAMING).items():
        with run.row(label) as row:
            inputs = run.inputs(shape)
            calls = {OURS: row.checked(inputs), SDPA: harness.sdpa(inputs)}
            calls |= _libraries(inputs, "FA3", "FA4")
            row.facts = {
                "sizes": shape.sizes,
                "flops": shape.flops,
                "in_mean": label in IN_THE_MEAN,
                "backend": SDPBackend(torch._fused_sdp_choice(**inputs.arguments())).name,
                "errors": harness.sampled_errors(inputs, calls),
            }
            row.ms = run.race(calls, 2 * LONG_TURN_MS)  # the margins here are a few per cent


def eight_bit(run: Run) -> None:
    for label in LONG:
        with run.row(label) as row:
            inputs = run.inputs(IN_THE_MEAN[label])
            ours = {precision: row.checked(inputs, precision) for precision in (EXACT, EIGHT_BIT)}
            row.facts = {
                "flops": IN_THE_MEAN[label].flops,
                "mib": {name: gpu.peak_beyond_results(call) / MIB for name, call in ours.items()},
                "input_mib": 3 * inputs.query.nbytes / MIB,
            }
            row.ms = run.race(ours | _libraries(inputs, "Sage") | _fa3_fp8(inputs), LONG_TURN_MS)
            row.at_least("the speed-up", row.ms[EXACT] / row.ms[EIGHT_BIT], 1.35)
            row.at_most(
                "memory over q, k, v", row.facts["mib"][EIGHT_BIT] / row.facts["input_mib"], 0.6
            )


def eight_bit_error(run: Run) -> None:
    """The calls fill the GPU. Otherwise the keys would be split, and short sums are kinder."""
    shape = run.fit(Shape(1, 4, 75_776, 75_776))
    for kind in eight_bit_inputs.KINDS:
        sizes = {"q_len": shape.q_len, "kv_len": shape.kv_len, "heads": shape.heads}
        _errors(run, kind, eight_bit_inputs.draw(kind, **sizes, device=run.device))
    if run.is_tiny or not activations.LONG_CACHE.exists():
        harness.note("Real activations need `python -m tests.support.activations --long` first.")
        return
    real = activations.long_inputs(torch.bfloat16, eight_bit_inputs.HEAD_DIM, run.device)
    for name, inputs in real.items():
        _errors(run, name, replace(inputs, query=inputs.query.repeat(1, 1, 8, 1)))


def _errors(run: Run, label: str, inputs: Inputs) -> None:
    with run.row(label) as row:
        calls = {precision: row.checked(inputs, precision) for precision in (EXACT, EIGHT_BIT)}
        calls |= _libraries(inputs, "Sage") | _fa3_fp8(inputs)
        calls.pop("FA3 FP8, kernel alone", None)
        rows = oracle.sample_rows(inputs.query.size(2), run.device, 1024)
        expected = oracle.oracle(inputs, rows).out[0]
        # Padded channels are not held against Sage, which divides by their scale of 0.
        unpadded = (expected != 0).flatten(0, 1).any(0)

        def mean_over_heads(out: Tensor) -> float:
            heads = zip(out[0][:, rows][..., unpadded], expected[..., unpadded], strict=True)
            return statistics.mean(oracle.relative_l2(*pair) for pair in heads)

        row.facts["errors"] = {name: mean_over_heads(call()) for name, call in calls.items()}


def other_inputs(run: Run) -> None:
    """Beside SDPA on the same input, and beside our call on plain input of the same sizes."""
    for label, shape in OTHER_INPUTS.items():
        with run.row(label) as row:
            inputs = run.inputs(shape)
            calls = {OURS: row.checked(inputs), SDPA: harness.sdpa(inputs)}
            row.facts["errors"] = harness.sampled_errors(inputs, calls)
            row.ms = run.race({**calls, "plain": row.checked(run.inputs(Shape(*shape.sizes)))})
    for label, lengths in PACKED.items():
        _packed(run, label, run.sized(lengths, tiny=(70, 20)))


def _packed(run: Run, label: str, lengths: Sequence[int]) -> None:
    with run.row(label) as row:
        total, longest = sum(lengths), max(lengths)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=run.device)
        inputs = run.inputs(Shape(1, 16, total, total))
        tensors = inputs.query, inputs.key, inputs.value
        packed = *(each[0].transpose(0, 1) for each in tensors), offsets, offsets, longest, longest
        out = b200_attn.attention_varlen(*packed).transpose(0, 1)[None]
        row.check(replace(inputs, cu_seq_q=offsets, cu_seq_k=offsets), out)
        sequences = zip(*(each.split(list(lengths), dim=2) for each in tensors), strict=True)
        each_alone = [row.checked(Inputs(*each)) for each in sequences]
        calls = {
            OURS: partial(b200_attn.attention_varlen, *packed),
            SDPA: partial(varlen.varlen_attn, *packed),
            "plain": lambda: [call() for call in each_alone],
        }
        row.ms = run.race(calls)


def host_time(run: Run) -> None:
    """It must precede any patch in the process, whose hook stays and would slow SDPA a little."""
    calls = {label: run.inputs(shape) for label, shape in SMALL_CALLS.items()}
    stock = {label: _host_ms(run, harness.sdpa(inputs)) for label, inputs in calls.items()}
    for label, inputs in calls.items():
        with run.row(label, strict=False) as row:
            explanation = b200_attn.explain(**inputs.arguments(), patched=True)
            row.expect(bool(explanation) == (label != "Declined"), f"the call is {explanation}")
            with b200_attn.patch():
                row.ms = {SDPA: stock[label], "patch": _host_ms(run, harness.sdpa(inputs))}
            if explanation:
                row.ms["attention"] = _host_ms(run, row.checked(inputs))
            row.at_most("the time over SDPA's", row.ms["patch"] / row.ms[SDPA], 2)


def _host_ms(run: Run, call: Call) -> float:
    """A reading has too few calls to fill the driver's queue, which would make the host wait."""
    readings, count = run.sized((15, 200), tiny=(1, 1))
    timer = timeit.Timer(call, setup=lambda: (call(), errors.wait_for(run.device)))
    return 1000 * statistics.median(timer.repeat(readings, count)) / count


def _libraries(inputs: Inputs, *names: str) -> dict[str, Call]:
    calls, tensors = {}, (inputs.query, inputs.key, inputs.value)
    for name in names:
        try:
            calls[name] = peers.contender(name, *tensors, inputs.is_causal, inputs.scale)
        except peers.LeftOut as reason:
            harness.note(f"{name} is left out: {reason}")
    return calls


def _fa3_fp8(inputs: Inputs) -> dict[str, Call]:
    """FA3 leaves quantising to its caller. That is eager here, so the kernel also races alone."""

    def quantise() -> tuple[list[Tensor], dict[str, Tensor]]:
        tensors, descales = [], {}
        for name, tensor in {"q": inputs.query, "k": inputs.key, "v": inputs.value}.items():
            largest = torch.linalg.vector_norm(tensor, math.inf, dim=(2, 3), keepdim=True)
            descale = largest / torch.finfo(_FP8).max
            tensors.append((tensor / descale).to(_FP8).transpose(1, 2))
            descales[f"{name}_descale"] = descale.flatten(1).float()
        return tensors, descales

    def attend(tensors: list[Tensor], descales: dict[str, Tensor]) -> Tensor:
        out = function(*tensors, softmax_scale=inputs.scale, **descales)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)

    try:
        function = peers.load("FA3", devices.supported_gpu(inputs.query.device))
        alone = partial(attend, *quantise())
        alone()
    except Exception as error:  # a build without FP8 raises anything
        harness.note(f"FA3's FP8 is left out: {error}")
        return {}
    return {"FA3 FP8": lambda: attend(*quantise()), "FA3 FP8, kernel alone": alone}
