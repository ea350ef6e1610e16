"""The manual's commands and code, and the examples, all run."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

from fpsim.cli.main import run
from tests.conftest import ROOT
from tests.oracles import normal

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What each example must print.
EXAMPLES = {
    "autotuning": r"(?s)gave (\S+)\n.*gave (?!\1\n)\S+\n",
    "batch_gap": r"differ by up to 1669\.25\n  FMA chains\n.*gemv:lanes=16,run=64",
    "batch_invariance": r"follow the batch.*2: [1-9].*\nfixed.*\{2: 0, 8: 0, 64: 0\}\n.*splits=8,merge=partials",
    "block_reduction": r"^([2-9]|\d\d) distinct",
    "cuda_gpt": r"(?s)^training on .*step 2: loss [12]\.\d+\nevery",
    "divergence": r"by lane: lane utilisation 5\d%.*\n.*100%",
    "forecaster": r"(?s)diverge in dropout.*comes earlier.*e-0\d degrees apart\nWhat remains is arithmetic",
    "four_gpus": r"(?s)v100.* \d% equal.*b200.*100% equal",
    "gradient_by_ranks": r"(?s)1 ranks: +0 of.*\n8 ranks: +[1-9].*same bits as: gloo\n.*\{1: 0, 2: 0, 4: 0, 8: 0\}",
    "hopper_matmul": r"^(\d+) of \1 elements.* 0 races\ndata race on shared",
    "last_block_done": r"^.* is (\S+)\n(.* is \1\n){3}$",
    "missing_barrier": r"data race on partial.*\n.*ones: (?!4096)",
    "published_results": r"^.*\n(.*same\n){15}the same, stochastic",
    "reproducible_forecaster": r"(?s)^Training on .*step 0: quantile loss 0\.[3-9].*step 19: quantile loss 0\.[0-2]",
    "same_sum_many_answers": r"random +\d\d distinct.*\nbinned +1 distinct",
    "tf32_against_binary32": r"as rounding\n.*as lower-precision",
    "triton_split_k": r"(?s)^[2-8] distinct.*compiled by Triton",
    "your_cuda_kernel": r"gives ([2-9]|\d\d) distinct.*\n.*by rounding\ndata race on .*partial.*<cuda>:8",
    "your_own_algorithm": r"compensated_pairwise.*at worst 0\.\d ULPs",
}
ARGUMENTS = {"batch_gap": ["2"], "reproducible_forecaster": ["--steps", "20"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def skip_without_libraries(code):
    for library in ("torch", "triton", "jax"):
        if f"import {library}" in code:
            pytest.importorskip(library)
    if re.search(r"__global__|\.cu\b", code):
        pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).normal(size=10000).astype("float32"))
    for name, matrix in zip("ABC", (a := normal((8, 64)), b := normal((64, 8), 1), a @ b), strict=True):
        np.save(name, matrix)
    Path("data.csv").write_text("id,price\n1,0.1\n2,19.99\n")
    for code in blocks(page, "cuda"):  # Each starts with its file's name, in a comment.
        Path(code.split()[1]).write_text(code)
    for line in "".join(blocks(page, "console")).splitlines():
        skip_without_libraries(line)
        assert run(shlex.split(line.removeprefix("$ fpsim "), comments=True)) == line.endswith("exits with 1"), line
    for code in blocks(page, "python"):
        skip_without_libraries(code)
        exec(code, {})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.parent == ROOT or f"](docs/{page.name}) |" in PAGES[0].read_text()
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert linked.exists() and (not anchor or anchor in [h.lower().replace(" ", "-") for h in headings]), target


def test_the_architecture_names_files_that_exist():
    paths = [path.as_posix() for top in ("fpsim", "tests") for path in (ROOT / top).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_readme_shows_real_output(capsys):
    run(shlex.split(blocks(PAGES[0], "sh")[0].partition("bin/fpsim ")[2]))
    simulated = capsys.readouterr().out.partition("  real NumPy")[0]
    assert blocks(PAGES[0], "text")[0].startswith(simulated)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Learn", "Debug", "Check", "Study"])
def test_the_readme_quotes_real_output(way, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = PAGES[0].read_text().partition(f"\n**{way}")[2].partition("\n**")[0]
    code = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", example))
    if script := re.search(r"`python (examples/\S+)`", example):
        code["python"] = (ROOT / script[1]).read_text()
    skip_without_libraries("".join(code.values()))
    Path("total.cu").write_text(code.get("cuda", ""))
    if "console" in code:
        run(shlex.split(code["console"].removeprefix("$ fpsim ")))
    else:
        exec(code["python"], {"__name__": "__main__"})
    assert set(code["text"].splitlines()) <= set(capsys.readouterr().out.splitlines())


def test_the_readme_lists_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    table = "".join(line for line in PAGES[0].read_text().splitlines() if line.startswith("| `"))
    assert all(f"`{extra}`" in table for extra in extras)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_examples(path, capsys, monkeypatch):
    skip_without_libraries(path.read_text())
    monkeypatch.setattr("sys.argv", [str(path), *ARGUMENTS.get(path.stem, [])])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(EXAMPLES[path.stem], capsys.readouterr().out)


@pytest.mark.slow
def test_the_simulating_page_shows_a_real_report(monkeypatch, capsys):
    pytest.importorskip("torch")
    page = ROOT / "docs" / "simulating.md"
    monkeypatch.chdir(ROOT)
    assert run(shlex.split(blocks(page, "sh")[0])[1:]) == 0
    assert blocks(page, "text")[0] in capsys.readouterr().err


@pytest.mark.slow
def test_the_reproducible_page_shows_real_digests(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    page = ROOT / "docs" / "reproducible.md"
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("FPSIM_REFERENCE_DATA", str(tmp_path))
    assert run([*shlex.split(blocks(page, "sh")[0])[1:], "--steps", "2"]) == 0
    assert set(blocks(page, "text")[0].splitlines()) <= set("".join(capsys.readouterr()).splitlines())
