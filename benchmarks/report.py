"""Turns saved figures into the tables of the docs and the chart. It needs no GPU."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.harness import EIGHT_BIT, EXACT, OURS, SDPA

Figures = Mapping[str, Any]  # figures.json
Rows = Mapping[str, Mapping[str, Any]]  # by section and label, those with no fault

PAGES = ("README.md", "docs/performance.md")
CHART = "docs/throughput.png"
_REGION = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
_LINES = {
    EXACT: "Exact: `patch(pipe)`",
    EIGHT_BIT: '8 bits: `precision="8bit"`',
    "sparse": 'Sparse: `sparse="sol"`',
    "both": "8 bits and sparse",
}
_NAMES = {EXACT: "Exact", EIGHT_BIT: "8 bits", "sparse": "Sparse", "both": "Both"}
_WAN = "Wan 1.3B, 480p"


def publish(figures: Figures, root: Path) -> None:
    rows = defaultdict(dict)
    for name, section in figures.items():
        rows[name] = {label: row for label, row in section["rows"].items() if not row["faults"]}
    machine = "; ".join(sorted({section["machine"] for section in figures.values()}))
    texts = {name: make(rows) for name, make in _TEXTS.items()}
    texts["machine"] = f"Measured on {machine}."
    if texts["headlines"]:
        texts["headlines"] += f"\n\nSpeed-ups over PyTorch's SDPA on {machine.partition(',')[0]}."
        texts["headlines"] += " The models have random weights."

    def fill(region: re.Match[str]) -> str:
        text = texts[region[2]].strip()
        return region[1] + (f"{text}\n" if text else "") + region[3]

    for page in PAGES:
        text, count = _REGION.subn(fill, (root / page).read_text())
        (root / page).write_text(text)
        print(f"Wrote {count} sets of figures into {page}.")
    if find_spec("matplotlib") is None:
        print("The chart needs matplotlib. Install it, and run again with --from.")
    else:
        _draw(rows, machine, root / CHART)


def summary(figures: Figures) -> str:
    """For the terminal: each section's seconds, and its missed targets and faults."""
    lines = []
    for name, section in figures.items():
        rows = section["rows"]
        targets = [f"{each} ({label})" for label, row in rows.items() for each in row["targets"]]
        missed = [each for each in targets if each.startswith("MISSED")]
        faults = [
            f"FAULT: {each} ({label})" for label, row in rows.items() for each in row["faults"]
        ]
        met = f"{len(targets) - len(missed)} of {len(targets)} targets met"
        lines.append(f"{name}: {len(rows)} rows in {section.get('seconds', '?')} s, {met}")
        lines += [f"  {each}" for each in missed + faults]
    return "\n".join(lines)


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """The keys are the headings. The first column is aligned left, and the others right."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    if len(headings) < 2:
        return ""
    cells = [[str(row.get(heading, "")) for heading in headings] for row in rows]
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ratio(row: Mapping[str, Any], slower: str, faster: str) -> str:
    return f"{row['ms'][slower] / row['ms'][faster]:.2f}x"


def _span(values: Iterable[float], form: str = "{:.2f}") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(form.format(each) for each in (ordered[0], ordered[-1])))


def _tflops(row: Mapping[str, Any]) -> dict[str, float]:
    return {
        _NAMES.get(name, name): row["facts"]["flops"] / ms / 1e9 for name, ms in row["ms"].items()
    }


def _rates(row: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{rate:,.0f}" for name, rate in _tflops(row).items()}


def _with_notes(table: Sequence[Mapping[str, object]], notes: Sequence[str]) -> str:
    return f"{markdown(table)}\n\n{' '.join(notes)}"


def _headlines(rows: Rows) -> str:
    call = "One attention call"
    loop, whole = "Wan 14B, 720p: denoising (projected)", "Wan 1.3B, 480p: 4 steps and the VAE"
    table = []
    for name, line in _LINES.items():
        cells = {"What you add": line}
        if sol := rows["sol"].get("Sol-Attn"):
            cells[call] = _ratio(sol, SDPA, name)
        for heading, section, time in (
            (loop, "schedule", "projected"),
            (whole, "generation", "whole"),
        ):
            if {SDPA, name} <= (found := rows[section]).keys():
                cells[heading] = f"{found[SDPA]['ms'][time] / found[name]['ms'][time]:.2f}x"
        table.append(cells)
    if streaming := [row["ms"] for row in rows["dense"].values() if not row["facts"]["in_mean"]]:
        span = _span((ms[SDPA] / ms[OURS] for ms in streaming), "{:.2f}x")
        table.append({"What you add": "Exact, in a streaming model", call: span})
    if {"attention", "step"} <= (found := rows["training"]).keys():
        line = f"Exact, in fine-tuning (a whole LoRA step: {_ratio(found['step'], SDPA, 'patch')})"
        table.append({"What you add": line, call: _ratio(found["attention"], SDPA, "patch")})
    return markdown(table)


def _dense(rows: Rows) -> str:
    found, table, speed_ups = rows["dense"], [], defaultdict(list)
    for label, row in found.items():
        ratios = {name: ms / row["ms"][OURS] for name, ms in row["ms"].items() if name != OURS}
        cells = {f"vs {name}": f"{ratio:.2f}x" for name, ratio in ratios.items()}
        sizes = ", ".join(map(str, row["facts"]["sizes"]))
        table.append({"TFLOP/s": label, "B, H, Lq, Lk, D": sizes, **_rates(row), **cells})
        for name in ratios if row["facts"]["in_mean"] else ():
            speed_ups[name].append(ratios[name])
    if not (count := len(speed_ups[SDPA])):
        return markdown(table)
    complete = {name: each for name, each in speed_ups.items() if len(each) == count}
    means = {f"vs {name}": f"**{geometric_mean(each):.2f}x**" for name, each in complete.items()}
    table.insert(count, {"TFLOP/s": f"**Geometric mean of these {count}**", **means})
    facts = [row["facts"] for row in found.values()]
    backends = " and ".join(sorted({f"`{each['backend']}`" for each in facts}))
    ours = _span((each["errors"][OURS] for each in facts), "{:.1e}")
    over = _span(each["errors"][OURS] / each["errors"][SDPA] for each in facts)
    return _with_notes(table, [f"SDPA chose {backends}. Our error is {ours}, or {over} times its."])


def _eight_bit(rows: Rows) -> str:
    found, notes = rows["eight_bit"], []
    table = [
        {"TFLOP/s": label, **_rates(row), "8 bits vs exact": _ratio(row, EXACT, EIGHT_BIT)}
        for label, row in found.items()
    ]
    if facts := [row["facts"] for row in found.values()]:
        share = _span(each["mib"][EIGHT_BIT] / each["input_mib"] for each in facts)
        exact = max(each["mib"][EXACT] for each in facts)
        notes.append(f"Beyond the output, 8 bits allocate {share} of the size of q, k and v,")
        notes.append(f"and the exact call at most {exact:.1f} MiB.")
    errors: dict[str, dict[str, str]] = defaultdict(dict)
    for kind, row in rows["eight_bit_error"].items():
        for name, error in row["facts"]["errors"].items():
            errors[_NAMES.get(name, name)][kind] = f"{100 * error:.2f}"
    by_contender = [{"Error, %": name, **cells} for name, cells in errors.items()]
    return f"{_with_notes(table, notes)}\n\n{markdown(by_contender)}"


def _sparse(rows: Rows) -> str:
    table, notes, found = [], [], rows["blocks"]

    def add(label: str, density: str, speed_up: str, efficiency: str = "") -> None:
        cells = {"Density": density, "vs our dense call": speed_up, "Efficiency": efficiency}
        table.append({"Blocks, rows x keys": label, **cells})

    if sol := rows["sol"].get("Sol-Attn"):
        for name, label in (("sparse", "Sol-Attn at tau 1"), ("both", "Sol-Attn in 8 bits")):
            add(label, f"{sol['facts']['density']:.3f}", _ratio(sol, EXACT, name))
    for row in filter(None, map(found.get, ("top-k", "top-k at 720p"))):
        for name, density in row["facts"]["density"].items():
            efficiency = row["facts"]["efficiency"][name]
            add(name, f"{density:.3f}", _ratio(row, "dense", name), f"{efficiency:.2f}")
    if large := found.get("large blocks"):
        facts, ms = large["facts"], large["ms"]
        speed_ups = _span((ms["dense"] / ms[name] for name in facts["density"]), "{:.2f}x")
        label = "128 and up: sliding tiles, and uneven masks"
        add(label, _span(facts["density"].values()), speed_ups, _span(facts["efficiency"].values()))
    if row := found.get("additions"):
        notes.append(
            f"With a mask of keys, 64 x 64 takes {_ratio(row, 'ragged', 'plain')} the time."
        )
        notes.append(f"At density 0.25, 8 bits are {_ratio(row, EXACT, EIGHT_BIT)} as fast.")
    if row := found.get("block-causal attn_mask"):
        speed_up = _ratio(row, "dense", OURS)
        notes.append(f"An `attn_mask` that is causal over 7 chunks is {speed_up} the dense call.")
    if row := found.get("memory"):
        mib = row["facts"]["mib"]
        notes.append(f"At `[1, 40, 75600, 128]` a mask for each head needs {mib:.0f} MiB more.")
    peers = [
        {"TFLOP/s on kept blocks": k, **_rates(row)} for k, row in rows["sparse_peers"].items()
    ]
    return f"{_with_notes(table, notes)}\n\n{markdown(peers)}"


def _models(rows: Rows) -> str:
    table, notes = [], []
    for label, section, time in (
        ("Wan 14B, 5 steps of 3 blocks", "schedule", "measured"),
        ("Projected to 40 blocks", "schedule", "projected"),
        ("Projected, with compiled blocks", "compiled_schedule", "projected"),
        ("Wan 1.3B, 4 steps and the VAE", "generation", "whole"),
    ):
        if found := rows[section]:
            cells = {_NAMES.get(k, k): f"{row['ms'][time] / 1000:.2f}" for k, row in found.items()}
            if "sparse" in found:
                cells["Density"] = f"{found['sparse']['facts']['density']:.3f}"
            table.append({"Seconds": label, **cells})
    if stock := rows["generation"].get(SDPA):
        share = stock["ms"]["decoding"] / stock["ms"]["whole"]
        notes.append(f"The VAE takes {share:.0%} of the generation with SDPA.")
    steps = []
    for label, row in rows["steps"].items():
        cells = {"SDPA, ms": f"{row['ms'][SDPA]:.1f}", "Exact": _ratio(row, SDPA, "patch")}
        if "processor" in row["ms"]:
            cells["With our processor"] = _ratio(row, SDPA, "processor")
        steps.append({"A step of two blocks": label, **cells})
    return f"{_with_notes(table, notes)}\n\n{markdown(steps)}"


def _training(rows: Rows) -> str:
    found, notes = rows["training"], []
    labels = {"attention": "Two forward passes and one backward take", "step": "A LoRA step takes"}
    for name, label in labels.items():
        if row := found.get(name):
            ms = row["ms"]
            notes.append(f"- {label} {ms['patch']:.1f} ms patched, and {ms[SDPA]:.1f} with SDPA.")
    if row := found.get("step"):
        mib = row["facts"]["mib"]
        notes[-1] += f" It peaks at {mib['patch']:,.0f} and {mib[SDPA]:,.0f} MiB."
    if row := found.get("loss"):
        losses, (ours, flash) = row["facts"]["losses"]["patch"], row["facts"]["gaps"].values()
        notes.append(
            f"- Over {len(losses)} steps on 7,800 tokens the loss goes from {losses[0]:.3f} to "
            f"{losses[-1]:.3f}. It stays within {ours:.1e} of SDPA's, and that of SDPA's flash "
            f"backend within {flash:.1e}."
        )
    return "\n".join(notes)


def _other_inputs(rows: Rows) -> str:
    table = []
    for label, row in rows["other_inputs"].items():
        cells = {"Time over plain": _ratio(row, OURS, "plain"), "vs SDPA": _ratio(row, SDPA, OURS)}
        if errors := row["facts"].get("errors"):
            is_comparable = 0 < errors[SDPA] < math.inf
            over = f"{errors[OURS] / errors[SDPA]:.2f}" if is_comparable else "n/a"
            cells["Error over SDPA's"] = over
        table.append({"Input": label, **cells})
    return markdown(table)


def _small_calls(rows: Rows) -> str:
    names = {SDPA: SDPA, "patch": "Under `patch()`", "attention": "`attention`"}
    table = [
        {"Host time, µs": label, **{names[k]: f"{1000 * ms:.0f}" for k, ms in row["ms"].items()}}
        for label, row in rows["host_time"].items()
    ]
    notes = []
    if ratios := [row["ms"][SDPA] / row["ms"]["patch"] for row in rows["short_sweep"].values()]:
        notes.append(f"The sweep's first {len(ratios)} served calls are {_span(ratios, '{:.2f}x')}")
        notes.append(f"SDPA, and {geometric_mean(ratios):.2f}x as a geometric mean.")
    return _with_notes(table, notes)


_TEXTS: dict[str, Callable[[Rows], str]] = {
    "headlines": _headlines,
    "dense": _dense,
    "eight_bit": _eight_bit,
    "sparse": _sparse,
    "models": _models,
    "training": _training,
    "other_inputs": _other_inputs,
    "small_calls": _small_calls,
}


def _draw(rows: Rows, machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        f"Dense bf16: {_WAN}": rows["dense"].get(_WAN),
        f"8 bits, from bf16 inputs: {_WAN}": rows["eight_bit"].get(_WAN),
        "Sparse bf16: 12.5% of the 64 x 64 blocks, counting those alone": next(
            iter(rows["sparse_peers"].values()), None
        ),
    }
    rates = {title: _tflops(row) for title, row in panels.items() if row}
    if not rates:
        return
    for each in rates.values():
        if each.pop(_NAMES[EXACT], None):
            each[OURS] = each.pop(_NAMES[EIGHT_BIT])
    heights = [len(each) for each in rates.values()]
    figure = Figure(figsize=(8, 0.9 + 0.4 * len(rates) + 0.26 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(rates), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, each) in zip(grid, rates.items(), strict=True):
        names = sorted(each, key=each.__getitem__)
        colours = ["#1565c0" if name == OURS else "#a9afb8" for name in names]
        bars = axes.barh(names, [each[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel(f"TFLOP/s, sustained, on {machine.partition(',')[0]}")
    figure.savefig(path, dpi=130)
    print(f"Wrote {path}.")
