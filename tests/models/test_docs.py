"""Runs the docs' examples on the simulated GPU, and checks their links, names and messages."""

import doctest
import inspect
import math
import re
import shlex
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import b200_attn
from b200_attn import __main__ as command_line
from b200_attn._core import sparsity
from tests.support import sol_pipelines
from tests.support.launcher import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "tests/*/README.md")
    for path in sorted(ROOT.glob(pattern))
}
EXEMPT = "# Not run in CI: "  # an example's first line, with the reason
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(*languages):
    return [
        (page, match[2])
        for page, text in PAGES.items()
        for match in _FENCE.finditer(text)
        if match[1] in languages and not match[2].startswith(EXEMPT)
    ]


def page_alone(parameter):
    return parameter if parameter in PAGES else ""


def anchors(path):
    headings = re.findall(r"^#+ (.*)", _FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


class Pipeline:
    """A tiny Wan that takes a prompt, and has embeddings in its place."""

    @cached_property
    def _tiny(self):
        return sol_pipelines.build("Wan", side=80)  # 75 tokens

    def __getattr__(self, name):
        return getattr(self._tiny.pipeline, name)

    def __call__(self, prompt):
        return SimpleNamespace(frames=self._tiny.generate(2, guidance_scale=1))


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


@pytest.fixture
def names(pinned_gpu, monkeypatch):
    """What the examples take for granted."""
    monkeypatch.setattr(sparsity, "LEAST_TOKENS", 64)
    q, k, v = inputs = tuple(torch.randn(3, 1, 2, 256, 128).bfloat16())
    batch = {
        "hidden_states": torch.randn(1, 16, 1, 8, 8).bfloat16(),
        "timestep": torch.ones(1),
        "encoder_hidden_states": torch.randn(1, 8, sol_pipelines.WIDTH).bfloat16(),
    }
    yield {
        **{"b200_attn": b200_attn, "math": math, "torch": torch, "device": "cpu"},
        **{"q": q, "k": k, "v": v, "model": Attention(), "inputs": inputs},
        **{"pipe": Pipeline(), "batch": batch},
        **{"out_a": q, "out_b": k, "lse_a": q[..., 0], "lse_b": k[..., 0]},
    }
    b200_attn.unpatch()


@pytest.mark.parametrize(("page", "code"), blocks("python"), ids=page_alone)
def test_an_example_runs_and_does_what_it_asks_for(names, pinned_gpu, page, code):
    if "pipe(" in code and "patch(" not in code:
        b200_attn.patch(names["pipe"])  # as the page did before
    exec(code, names)
    if "patch(pipe" in code and "pipe(" not in code:
        names["pipe"]("A fox")
    if "program" in names:
        assert "b200_attn.attention" in str(names["program"].graph)
    elif "b200_attn." in re.sub(r"from \S+", "", code):
        stats, asked = b200_attn.stats(), re.sub("#.*", "", code)
        assert stats.served and not stats.declined, stats
        assert bool(stats.sparse) == ("sparse=" in asked)
        assert any("8bit" in name for name in stats.kernels) == ('"8bit"' in asked)


@pytest.mark.parametrize(("page", "session"), blocks("pycon"), ids=page_alone)
def test_a_session_prints_what_it_shows(names, page, session):
    test = doctest.DocTestParser().get_doctest(session, names, page, page, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", _FENCE.sub("", PAGES[page])):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_commands_exist():
    shell = "".join(code for _, code in blocks("sh"))
    commands = re.findall(r"python -m b200_attn (.*)", shell)
    targets = re.findall(r"^make ([\w-]+)", shell, re.MULTILINE)
    assert commands and targets
    for command in commands:
        command_line._parser().parse_args(shlex.split(command, comments=True))
    assert set(targets) <= set(re.findall(r"\n([\w-]+):", (ROOT / "Makefile").read_text()))


def test_signatures_are_the_real_ones():
    text = "".join(code for page, code in blocks("text") if page == "docs/api.md")
    signatures = re.findall(r"([\w.]+)(\(.*?\))", text, re.DOTALL)
    assert signatures
    for name, parameters in signatures:
        shown = inspect.signature(eval(f"lambda {' '.join(parameters[1:-1].split())}: None"))
        real = inspect.signature(attrgetter(name)(b200_attn)).parameters.values()
        assert [*shown.parameters.values()] == [x.replace(annotation=x.empty) for x in real]


def test_every_public_name_is_documented():
    manual = "".join(text for page, text in PAGES.items() if page.startswith("docs/"))
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    hosts = [path.stem for path in ROOT.glob("b200_attn/integrations/[a-z]*.py")]
    assert not {*b200_attn.__all__, *b200_attn.masks.__all__, *hosts} - {*re.findall(r"\w+", code)}


def source():
    """With the strings that continue on the next line joined."""
    files = [*ROOT.glob("b200_attn/**/*.py"), *ROOT.glob("build_support/*.py")]
    return re.sub(r'"\n\s*f?"', "", "".join(path.read_text() for path in files))


def test_troubleshooting_quotes_real_messages():
    cells = re.findall(r"^\| (`.*?`) \|", PAGES["docs/troubleshooting.md"], re.MULTILINE)
    messages = [each for cell in cells for each in re.findall("`(.*?)`", cell)]
    assert messages
    assert not [each for each in messages if each not in source()]


def test_the_package_names_pages_that_exist():
    pages = set(re.findall(r"docs/[\w-]+\.md", source()))
    assert pages and pages <= set(PAGES)
