"""Fine-tuning with and without a patch: attention alone, and a LoRA on blocks of Wan 1.3B."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import b200_attn
from benchmarks.harness import LONG_TURN_MS, MIB, SDPA, Row, Run
from benchmarks.shapes import WAN, Shape
from tests.support import gradients
from tests.support.gradients import leaves, with_leaves
from tests.support.oracle import ROW_TOLERANCE, Inputs, relative_l2
from tests.support.tensors import as_transposed

PATCHED, FLASH = "patch", "SDPA's flash"
SETTINGS: dict[str, Callable[[], contextlib.AbstractContextManager]] = {
    SDPA: contextlib.nullcontext,
    PATCHED: b200_attn.patch,
    FLASH: partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
}
TARGET = 1.06
BLOCKS, RANK, STEPS = 3, 32, 50
SHORT_CLIP = 5  # latent frames: 7,800 tokens, which a patch still serves
# Batch, heads, queries and keys.
SWEEP = [
    *((8, 16, 2048, 2048), (1, 24, 4608, 4608), (4, 16, 4096, 4096), (1, 16, 8192, 8192)),
    *((1, 12, 16_384, 16_384), (1, 12, 32_760, 512), (16, 24, 1024, 1024)),
]


def training(run: Run) -> None:
    with run.row("attention") as row:
        _race_passes(run, row, run.inputs(WAN), forwards=2)  # as under a checkpoint
        row.at_least("the speed-up", row.ms[SDPA] / row.ms[PATCHED], TARGET)
    torch.cuda.empty_cache()

    lora, pair = Lora(run), (SDPA, PATCHED)
    with run.row("step", strict=False) as row:
        _expect_served(row, lora)
        row.ms = run.race({name: partial(lora.step, name) for name in pair})
        peak = row.facts["mib"] = {name: lora.peak_mib(name) for name in pair}
        row.at_least("the speed-up", row.ms[SDPA] / row.ms[PATCHED], TARGET)
        row.at_most("the peak MiB", peak[PATCHED], peak[SDPA])
    with run.row("loss", strict=False) as row:
        lora.clips = [clip[:, :, :SHORT_CLIP] for clip in lora.clips]
        _expect_served(row, lora)
        losses = {name: lora.losses(name, run.sized(STEPS, tiny=1)) for name in SETTINGS}
        gaps = {name: (losses[name] - losses[SDPA]).abs().max().item() for name in (PATCHED, FLASH)}
        row.facts = {"losses": {name: each.tolist() for name, each in losses.items()}, "gaps": gaps}
        row.at_most("the largest gap to SDPA's loss", gaps[PATCHED], gaps[FLASH])


def training_sweep(run: Run) -> None:
    """One forward and one backward pass with the host's time, also where a patch would decline."""
    for head_dim in (128, 64):
        causal = Shape(1, 16, 8192, 8192, head_dim, causal=True)
        masked = replace(causal, causal=False, mask="keys, bool", kept=0.99)
        cases = {
            str(each): each for each in (*(Shape(*s, head_dim) for s in SWEEP), causal, masked)
        }
        heads_first = Shape(*SWEEP[1], head_dim)  # the output's gradient must then be copied
        for label, shape in {**cases, f"{heads_first}; heads first": heads_first}.items():
            with run.row(label, strict=False) as row:
                inputs = with_leaves(run.inputs(shape))
                row.facts["is_served"] = bool(b200_attn.explain(**inputs.arguments(), patched=True))
                if label not in cases:
                    inputs = replace(inputs, query=inputs.query.contiguous())
                with b200_attn.strict():
                    _race_passes(run, row, inputs, forwards=1)


def _passes(attend: Callable[..., Tensor], inputs: Inputs, d_out: Tensor, forwards: int) -> tuple:
    for _ in range(forwards):
        out = attend(**inputs.arguments())
    return torch.autograd.grad(out, leaves(inputs), d_out)


def _race_passes(run: Run, row: Row, inputs: Inputs, forwards: int) -> None:
    """`sdpa` is what a patch makes of SDPA, without the time that patching takes."""
    inputs, d_out = with_leaves(inputs), as_transposed(torch.randn_like(inputs.query))
    functions = {SDPA: F.scaled_dot_product_attention, PATCHED: b200_attn.sdpa}
    calls = {name: partial(_passes, f, inputs, d_out, forwards) for name, f in functions.items()}
    found = [each[:1, :1] for each in calls[PATCHED]()]
    # Float64 takes 40 GiB for one head of 32,760 tokens.
    head = Inputs(*(each[:1, :1] for each in leaves(inputs)), inputs.attn_mask, inputs.is_causal)
    error = max(map(relative_l2, found, gradients.exact_gradients(head, d_out[:1, :1])))
    row.expect(error <= ROW_TOLERANCE[d_out.dtype], f"a gradient is {error:.2e} from float64")
    row.facts["error"] = error
    row.ms = run.race(calls, LONG_TURN_MS)


def _expect_served(row: Row, lora: "Lora") -> None:
    b200_attn.stats(reset=True)
    lora.step(PATCHED)
    row.expect(b200_attn.stats().served >= 2 * BLOCKS, "self-attention was not served twice")


class Lora:
    """Flow matching on a few fixed clips, with LoRAs on the attention layers' projections."""

    def __init__(self, run: Run) -> None:
        import peft

        from tests.support import denoisers

        denoiser = denoisers.build("Wan", run.device, published=not run.is_tiny, blocks=BLOCKS)
        self.model, self.inputs = denoiser.model.requires_grad_(False).train(), denoiser.inputs
        layers = ["to_q", "to_k", "to_v", "to_out.0"]
        self.model.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))
        self.model.enable_gradient_checkpointing()
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        for weight in self.weights:
            weight.data = weight.data.float()
        self.initial = [each.detach().clone() for each in self.weights]
        latent = self.inputs["hidden_states"]
        self.clips = [
            torch.randn_like(run.sized(latent, tiny=latent[..., :2, :2])) for _ in range(4)
        ]
        self.restart()

    def restart(self) -> None:
        torch.manual_seed(0)
        for weight, initial in zip(self.weights, self.initial, strict=True):
            weight.data.copy_(initial)
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-3)

    def step(self, setting: str, index: int = 0) -> Tensor:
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

    def losses(self, setting: str, steps: int) -> Tensor:
        self.restart()
        return torch.stack([self.step(setting, index) for index in range(steps)])

    def peak_mib(self, setting: str) -> float:
        self.step(setting)
        torch.cuda.reset_peak_memory_stats()
        self.step(setting)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] / MIB
