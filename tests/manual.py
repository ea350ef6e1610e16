"""Run a page of the manual as a reader would, from top to bottom, and compare what it quotes with what is printed.

- A `cuda` or `python` block whose first line is a file's name, in a comment, is saved as that file.
- Any other `python` block is run, in one namespace for the page. A `text` block right after it quotes its output.
- In a `console` block, each `$` line is run, and the lines under it quote its output. Its status must be 0, or what a
  closing `# exits with 1` says.

A quotation is some of the output's lines, in their order, and `...` stands for any text. After the HTML comment
`FIGURES_VARY`, the numbers in the next quotations are a real run's, but another CPU or library may give others.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from fpsim.cli.main import run

FIGURES_VARY = "<!--figures-vary-->"
BLOCK = re.compile(rf"(?ms)^({FIGURES_VARY}\n)?```(\w+)\n(.*?)^```(?:\n\n({FIGURES_VARY}\n)?```text\n(.*?)^```)?")
NUMBER = r"[-+]?(?:0x[0-9a-f]+|\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?)"


class Step(NamedTuple):
    language: str
    code: str
    quoted: str
    figures_vary: bool

    @property
    def file_name(self):
        named = re.match(r"(?:#|//) (\w+\.\w+)\n", self.code)
        return named and named[1]


def steps(page):
    for varies, language, code, output_varies, output in BLOCK.findall(page.read_text()):
        if language == "console":
            for command in re.split(r"(?m)^\$ ", code.replace("\\\n", ""))[1:]:
                line, _, quoted = command.partition("\n")
                yield Step(language, line, quoted, bool(varies))
        else:
            yield Step(language, code, output, bool(output_varies))


def skip_without_libraries(code):
    code += "".join(Path(name).read_text() for name in re.findall(r"[\w/]+\.py\b", code) if Path(name).exists())
    for library in ("torch", "triton", "jax"):
        if f"import {library}" in code:
            pytest.importorskip(library)
    if re.search(r"__global__|\.cu\b", code):
        pytest.importorskip("cuda.bindings.nvrtc")


def take(step, namespace):
    if step.file_name:
        Path(step.file_name).write_text(step.code)
    elif step.language == "python":
        skip_without_libraries(step.code)
        exec(step.code, namespace)
    elif step.language == "console":
        skip_without_libraries(step.code)
        status = re.search(r"# exits with (\d)$", step.code)
        assert _status_of(step.code) == (int(status[1]) if status else 0), step.code


def _status_of(command):
    if command.startswith("fpsim "):
        return run(shlex.split(command, comments=True)[1:])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(command, shell=True, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode


def misquoted(step, printed):
    """The first quoted line that was not printed, or None."""
    lines = iter(printed.splitlines())
    for wanted in filter(str.strip, step.quoted.splitlines()):
        if not any(_matches(wanted, line, step.figures_vary) for line in lines):
            return wanted
    return None


def _matches(wanted, line, figures_vary):
    if figures_vary:
        wanted, line = (" ".join(re.sub(NUMBER, "0", each).split()) for each in (wanted, line))
    return re.fullmatch(".*".join(map(re.escape, wanted.rstrip().split("..."))), line.rstrip())
