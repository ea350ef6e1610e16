"""The manual's commands and code, and the examples, all run."""

import importlib
import inspect
import re
import runpy
import shlex
import shutil
import tomllib

import pytest

from fpsim.cli.main import fpsim as commands
from fpsim.cli.main import run
from tests.conftest import ROOT
from tests.manual import misquoted, skip_without_libraries, steps, take

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OTHER_PROGRAMS_FLAGS = {"--help", "--use_fast_math", "--fmad", "--xla_gpu_"}
PUBLIC_MODULES = "ieee", "array", "testing", "torch", "triton", "jax"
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
    "train": r"^loss \d\.\d{9} on cpu$",
    "triton_split_k": r"(?s)^[2-8] distinct.*compiled by Triton",
    "your_cuda_kernel": r"gives ([2-9]|\d\d) distinct.*\n.*by rounding\ndata race on .*partial.*<cuda>:8",
    "your_own_algorithm": r"compensated_pairwise.*at worst 0\.\d ULPs",
}
ARGUMENTS = {"batch_gap": ["2"], "reproducible_forecaster": ["--steps", "20"]}


def page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_a_page_runs_and_quotes_what_it_prints(page, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    namespace = {}
    for step in (each for each in steps(page) if each.language != "sh"):
        take(step, namespace)
        printed = "".join(capsys.readouterr())
        assert misquoted(step, printed) is None, f"{step.code}\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_a_page_has_no_code_that_goes_unrun(page):
    """The README's `sh` commands make a venv, and CI runs them. A lone `text` block lists signatures."""
    also = {"README.md": {"sh"}, "api.md": {"text"}}.get(page.name, set())
    assert {step.language for step in steps(page)} <= {"console", "python", "cuda", *also}


def test_the_flags_and_scripts_that_prose_names_exist():
    flags = {
        flag
        for name in commands.list_commands(None)
        for each in commands.get_command(None, name).params
        for flag in (*each.opts, *each.secondary_opts)
    }
    for page in PAGES:
        for code in re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", page.read_text())):
            if code.startswith(("--", "fpsim ")):
                assert set(re.findall(r"--[\w-]+", code)) <= flags | OTHER_PROGRAMS_FLAGS, code
            for script in re.findall(r"\b(?:benchmarks|tests)[./][\w./]+", code):
                path = ROOT / script.removesuffix(".py").replace(".", "/")
                assert (ROOT / script).exists() or path.is_dir() or path.with_suffix(".py").exists(), code


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_links_lead_somewhere(page):
    assert page.parent == ROOT or f"]({page_name(page)})" in PAGES[0].read_text()
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert linked.exists() and (
            not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        ), target


def test_the_architecture_names_files_that_exist():
    paths = [path.as_posix() for top in ("fpsim", "tests") for path in (ROOT / top).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_readme_shows_its_first_command_s_output(capsys):
    first, *_ = steps(PAGES[0])
    run(shlex.split(first.code.partition("bin/fpsim ")[2]))
    assert first.quoted and misquoted(first, capsys.readouterr().out) is None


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


@pytest.mark.parametrize("module", ["fpsim", *(f"fpsim.{name}" for name in PUBLIC_MODULES)])
def test_a_public_function_says_what_it_takes_returns_and_raises(module):
    skip_without_libraries(module.replace("fpsim.", "import "))
    module = importlib.import_module(module)
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        named = [each.name for each in inspect.signature(function).parameters.values()]
        assert {*named, "Returns", "Raises"} <= set(re.findall(r"\w+", function.__doc__)), function.__name__
