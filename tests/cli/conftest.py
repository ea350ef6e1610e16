import json
from typing import NamedTuple

import pytest

from fpsim.cli.main import run


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = run([str(argument) for argument in arguments])
        return Finished(status, *capsys.readouterr())

    return call


@pytest.fixture
def cli_json(cli):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    def call(*arguments):
        finished = cli(*arguments, "--json")
        assert finished.status in (0, 1), finished.err
        document = json.loads(finished.out, parse_constant=refuse)
        assert {"schema", "value", "bits", "settings"} <= document.keys()
        return document

    return call
