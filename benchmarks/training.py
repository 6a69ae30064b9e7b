"""Fine-tuning, with and without `patch`: attention alone, and a LoRA step of Wan 1.3B's blocks.

Attention alone is two forward passes and a backward pass, as under a checkpoint. The model has
random weights, in bf16, and needs peft. Its loss is also followed for fifty steps.

With --sweep it times one forward and one backward pass at many sizes instead, with the host's time,
to show where a patch gains. It forces the kernels on the calls that a patch would leave.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import b200_attn
from benchmarks import harness
from benchmarks.table import against_limit, against_target, print_table
from tests.support import gpu
from tests.support.gradients import check_gradients, leaves, with_leaves
from tests.support.oracle import Inputs, relative_l2
from tests.support.tensors import as_transposed

STOCK, PATCHED, FLASH = "SDPA", "patched", "SDPA's flash"
SETTINGS: dict[str, Callable[[], contextlib.AbstractContextManager]] = {
    STOCK: contextlib.nullcontext,
    PATCHED: b200_attn.patch,
    FLASH: functools.partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
}
TARGET = 1.06
BLOCKS, RANK, STEPS = 3, 32, 50
# Batch, heads, queries and keys.
SWEEP = [
    *((8, 16, 2048, 2048), (1, 24, 4608, 4608), (4, 16, 4096, 4096), (1, 16, 8192, 8192)),
    *((1, 12, 16_384, 16_384), (1, 12, 32_760, 512), (16, 24, 1024, 1024)),
]


def passes(setting: str, inputs: Inputs, d_out: torch.Tensor, forwards: int) -> tuple:
    for _ in range(forwards):
        out = attend(setting, inputs)
    return torch.autograd.grad(out, leaves(inputs), d_out)


def attend(setting: str, inputs: Inputs) -> torch.Tensor:
    """`sdpa` is what a patch makes of SDPA, without the time that patching takes."""
    function = b200_attn.sdpa if setting == PATCHED else F.scaled_dot_product_attention
    return function(**inputs.arguments())


def race_passes(benchmark: harness.Benchmark, inputs: Inputs, forwards: int) -> dict[str, float]:
    d_out = as_transposed(torch.randn_like(inputs.query))
    calls = {
        name: functools.partial(passes, name, inputs, d_out, forwards) for name in (STOCK, PATCHED)
    }
    with b200_attn.strict():
        ours, theirs = calls[PATCHED](), calls[STOCK]()
        differences = [relative_l2(a, b.double()) for a, b in zip(ours, theirs, strict=True)]
        assert max(differences) < 0.01, f"the gradients differ from SDPA's by {differences}"
        return benchmark.race(str(list(inputs.query.shape)), calls)


def speed_row(label: str, ms: dict[str, float]) -> dict[str, object]:
    speed_up = ms[STOCK] / ms[PATCHED]
    times = {f"{name} ms": f"{each:.2f}" for name, each in ms.items()}
    return {"Work": label, **times, "speed-up": f"{speed_up:.3f}x"}


def check_one_head(inputs: Inputs) -> None:
    """Against float64, which at this length takes 40 GiB for a head."""
    one = with_leaves(Inputs(*(each[:, :1] for each in leaves(inputs))))
    d_out = torch.randn_like(one.query)
    with b200_attn.strict():
        check_gradients(one, d_out, passes(PATCHED, one, d_out, 1))


class Training:
    """Flow matching on a few fixed clips, with LoRAs on the attention layers' projections."""

    def __init__(self, device: str = "cuda", published: bool = True) -> None:
        import peft

        from tests.support import denoisers

        denoiser = denoisers.build("Wan", device, published=published, blocks=BLOCKS)
        self.model, self.inputs = denoiser.model.requires_grad_(False).train(), denoiser.inputs
        layers = ["to_q", "to_k", "to_v", "to_out.0"]
        self.model.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))
        self.model.enable_gradient_checkpointing()
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        for weight in self.weights:
            weight.data = weight.data.float()
        self.initial = [each.detach().clone() for each in self.weights]
        self.clips = [torch.randn_like(self.inputs["hidden_states"]) for _ in range(4)]
        self.restart()

    def restart(self) -> None:
        torch.manual_seed(0)
        for weight, initial in zip(self.weights, self.initial, strict=True):
            weight.data.copy_(initial)
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-3)

    def step(self, setting: str, index: int = 0) -> torch.Tensor:
        clip = self.clips[index % len(self.clips)]
        noise = torch.randn_like(clip)
        inputs = {**self.inputs, "hidden_states": (clip + noise) / 2}
        with SETTINGS[setting]():
            with torch.autocast(clip.device.type, torch.bfloat16):
                prediction = self.model(**inputs, return_dict=False)[0]
            loss = F.mse_loss(prediction.float(), (noise - clip).float())
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def losses(self, setting: str) -> list[float]:
        self.restart()
        return torch.stack([self.step(setting, index) for index in range(STEPS)]).tolist()

    def peak_mib(self, setting: str) -> float:
        self.step(setting)
        torch.cuda.reset_peak_memory_stats()
        self.step(setting)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] / harness.MIB


def fine_tune(benchmark: harness.Benchmark) -> None:
    results = benchmark.results
    inputs = with_leaves(gpu.normal(1, 12, 32_760, 32_760))
    check_one_head(inputs)
    results["attention ms"] = race_passes(benchmark, inputs, forwards=2)
    del inputs

    training, pair = Training(), (STOCK, PATCHED)
    b200_attn.stats(reset=True)
    training.step(PATCHED)
    print(f"{b200_attn.stats()}\n")
    assert b200_attn.stats().served >= 2 * BLOCKS, "self-attention was not served in both passes"
    steps = {name: functools.partial(training.step, name) for name in pair}
    results["step ms"] = benchmark.race("LoRA step", steps)
    labels = {"attention ms": "attention alone", "step ms": f"LoRA step, {BLOCKS} blocks"}
    print_table(
        [
            speed_row(label, results[key])
            | {"target": against_target(results[key][STOCK] / results[key][PATCHED], TARGET)}
            for key, label in labels.items()
        ]
    )

    peak = results["peak MiB"] = {name: training.peak_mib(name) for name in pair}
    print(f"Peak MiB: {peak[PATCHED]:.1f}, {against_limit(peak[PATCHED], peak[STOCK])}\n")

    losses = results["losses"] = {name: training.losses(name) for name in SETTINGS}
    gaps = {
        name: (torch.tensor(losses[name]) - torch.tensor(losses[STOCK])).abs()
        for name in (PATCHED, FLASH)
    }
    print_table(
        [
            {
                f"Loss over {STEPS} steps": name,
                "first": f"{each[0]:.5f}",
                "last": f"{each[-1]:.5f}",
                "mean gap to SDPA's": f"{gaps[name].mean():.2e}" if name in gaps else "",
                "largest gap": f"{gaps[name].max():.2e}" if name in gaps else "",
            }
            for name, each in losses.items()
        ]
    )


def sweep(benchmark: harness.Benchmark) -> None:
    rows = benchmark.results["rows"] = []
    for sizes in SWEEP:
        for head_dim in (128, 64):
            plain = with_leaves(gpu.normal(*sizes, head_dim))
            kinds = {"": plain}
            if sizes[2] == sizes[3] == 8192 and sizes[0] == 1:
                kept = torch.arange(sizes[3], device="cuda").view(1, 1, 1, -1) < sizes[3] - 100
                kinds[" causal"] = replace(plain, is_causal=True)
                kinds[" key mask"] = replace(plain, attn_mask=kept)
            if sizes[2] == 4608:  # the output's gradient must then be copied
                kinds[" heads first"] = with_leaves(replace(plain, query=plain.query.contiguous()))
            for kind, inputs in kinds.items():
                is_served = bool(b200_attn.explain(**inputs.arguments(), patched=True))
                row = speed_row(f"{[*sizes, head_dim]}{kind}", race_passes(benchmark, inputs, 1))
                rows.append(row | {"a patch": "serves" if is_served else "leaves"})
    print_table(rows)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--sweep", action="store_true", help="time many sizes instead")
    options = parser.parse_args()
    name = "training_sweep" if options.sweep else "training"
    with harness.running(name, options, strict=False) as benchmark:
        (sweep if options.sweep else fine_tune)(benchmark)


if __name__ == "__main__":
    main()
