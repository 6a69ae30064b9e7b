"""One step of a diffusers transformer, with and without `patch`.

Eager, bf16, published widths, random weights, two blocks. HunyuanVideo 1.5 also runs with our
processor, which its target is for.

With --compiled it is Wan 14B at 720p instead, with its blocks compiled, and also in 8 bits.
"""

import copy
from collections.abc import Callable
from functools import partial

import diffusers
import torch

import b200_attn
from b200_attn.integrations import diffusers_hunyuan_video15
from benchmarks import harness
from benchmarks.baselines import EIGHT_BIT, EXACT, OURS
from benchmarks.table import against_target, print_table
from tests.support import denoisers
from tests.support.oracle import relative_l2

# The label, the model, its options, and the speed-up that it should reach.
MODELS = [
    ("Wan 1.3B", "Wan", {}, 1.10),
    ("HunyuanVideo", "HunyuanVideo", {"latent": (17, 68, 120)}, 1.20),
    ("HunyuanVideo 1.5", "HunyuanVideo 1.5", {}, 3.0),
]
PROCESSORS = {"HunyuanVideo 1.5": diffusers_hunyuan_video15.install}

WAN_14B = {"num_attention_heads": 40, "ffn_dim": 13_824, "num_layers": 2}
WAN_14B_INPUTS = {"hidden_states": (1, 16, 21, 90, 160), "encoder_hidden_states": (1, 512, 4096)}
EIGHT_BIT_TARGET = 1.45  # over stock compiled, with the weights as initialised


def measure(benchmark: harness.Benchmark, label: str, denoiser: denoisers.Denoiser) -> dict:
    def patched(model: torch.nn.Module | None = None) -> torch.Tensor:
        with b200_attn.patch(model):
            return denoiser.step()

    calls = {"SDPA": denoiser.step, OURS: patched, "model only": lambda: patched(denoiser.model)}
    if label in PROCESSORS:
        with_processor = copy.deepcopy(denoiser)
        PROCESSORS[label](with_processor.model)
        calls["processor"] = with_processor.step

    stock, differences = denoiser.step().double(), []
    for name in (name for name in calls if name != "SDPA"):
        b200_attn.stats(reset=True)
        differences.append(relative_l2(calls[name](), stock))
        stats = b200_attn.stats()
        print(f"{label}, {name}\n{stats}\n")
        assert stats.served == denoiser.attention_calls, "some attention calls were not served"
        assert differences[-1] <= denoisers.TOLERANCE, f"{differences[-1]:.2e} away from stock"

    return {
        "latent": list(denoiser.inputs["hidden_states"].shape),
        "difference": max(differences),
        "ms": benchmark.race(label, calls),
    }


def table_row(label: str, row: dict, target: float) -> dict[str, object]:
    times = row["ms"]
    speed_up = times["SDPA"] / times.get("processor", times[OURS])
    return {
        "Model": label,
        "latent": row["latent"],
        "stock ms": f"{times['SDPA']:.1f}",
        "patch() ms": f"{times[OURS]:.1f}",
        "patch(model) ms": f"{times['model only']:.1f}",
        "processor ms": f"{times['processor']:.1f}" if "processor" in times else "",
        "speed-up": f"{speed_up:.3f}x",
        "difference": f"{row['difference']:.1e}",
        "target": against_target(speed_up, target),
    }


def time_eager(benchmark: harness.Benchmark) -> None:
    rows = benchmark.results["rows"] = {}
    for label, name, settings, _ in MODELS:
        denoiser = denoisers.build(name, "cuda", published=True, **settings)
        rows[label] = measure(benchmark, label, denoiser)
    print_table([table_row(label, rows[label], target) for label, *_, target in MODELS])


def compiled_wan_14b(device: str) -> denoisers.Denoiser:
    """Its blocks share one graph, which compiles much sooner than the whole model's."""
    with torch.device(device):
        model = diffusers.WanTransformer3DModel(**WAN_14B)
        inputs = {name: torch.randn(size).bfloat16() for name, size in WAN_14B_INPUTS.items()}
        inputs["timestep"] = torch.tensor([500.0])
    torch.nn.Module.to(model, torch.bfloat16)  # diffusers' override warns about float32 modules
    model.eval().compile_repeated_blocks(fullgraph=True, dynamic=False)
    return denoisers.Denoiser(model, inputs, attention_calls=2 * len(model.blocks))


def set_score_gain(model: torch.nn.Module, gain: float) -> None:
    """Self-attention's scores become `gain` times as large as initialised. Nothing recompiles."""
    for block in model.blocks:
        torch.nn.init.constant_(block.attn1.norm_q.weight, gain)


def step_and_count(step: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, tuple[int, int]]:
    """The output, how many calls were served, and how many of those in 8 bits."""
    b200_attn.stats(reset=True)
    out, stats = step(), b200_attn.stats()
    in_8_bits = sum(calls for kernel, calls in stats.kernels.items() if EIGHT_BIT in kernel)
    return out, (stats.served, in_8_bits)


def measure_compiled(benchmark: harness.Benchmark, denoiser: denoisers.Denoiser) -> dict:
    def patched(precision: str) -> torch.Tensor:
        with b200_attn.patch(precision=precision):
            return denoiser.step()

    calls = {"SDPA": denoiser.step, **{name: partial(patched, name) for name in (EXACT, EIGHT_BIT)}}
    stock, (served, _) = step_and_count(denoiser.step)
    assert served == 0, "the stock step reached our kernels"
    exact, counts = step_and_count(calls[EXACT])
    assert counts == (denoiser.attention_calls, 0), f"served, and in 8 bits: {counts}"
    eight_bit, (served, in_8_bits) = step_and_count(calls[EIGHT_BIT])
    assert served == denoiser.attention_calls, "some attention calls were not served"
    # Cross-attention has so few keys that it may stay exact.
    assert in_8_bits >= len(denoiser.model.blocks), "self-attention did not run in 8 bits"
    return {
        "difference": {
            EXACT: relative_l2(exact, stock.double()),
            EIGHT_BIT: relative_l2(eight_bit, stock.double()),
        },
        "ms": benchmark.race("compiled", calls),
    }


def compiled_table_row(gain: float, row: dict) -> dict[str, object]:
    times = row["ms"]
    cells = {"Wan 14B, compiled": f"scores x {gain:g}", "stock ms": f"{times['SDPA']:.1f}"}
    for name in (EXACT, EIGHT_BIT):
        cells[f"{name} ms"] = f"{times[name]:.1f}"
        cells[f"{name} speed-up"] = f"{times['SDPA'] / times[name]:.3f}x"
        cells[f"{name} difference"] = f"{row['difference'][name]:.1e}"
    if gain == 1:
        cells["target"] = against_target(times["SDPA"] / times[EIGHT_BIT], EIGHT_BIT_TARGET)
    return cells


def time_compiled(benchmark: harness.Benchmark, device: str = "cuda") -> None:
    denoiser = compiled_wan_14b(device)
    rows = benchmark.results["rows_by_score_gain"] = {}
    for gain in benchmark.options.score_gains:
        set_score_gain(denoiser.model, gain)
        rows[gain] = measure_compiled(benchmark, denoiser)
    print_table([compiled_table_row(gain, row) for gain, row in rows.items()])
    for row in rows.values():
        for name, difference in row["difference"].items():
            assert difference <= denoisers.TOLERANCE, f"{name} is {difference:.2e} away from stock"


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--compiled", action="store_true", help="time compiled Wan 14B instead")
    parser.add_argument(
        "--score-gains",
        nargs="+",
        type=float,
        default=[1.0, 3.0],
        metavar="GAIN",
        help="with --compiled: a row for each factor on self-attention's scores",
    )
    options = parser.parse_args()
    name = "compiled_transformer_step" if options.compiled else "transformer_step"
    with harness.running(name, options) as benchmark:
        if options.compiled:
            time_compiled(benchmark)
        else:
            time_eager(benchmark)


if __name__ == "__main__":
    main()
