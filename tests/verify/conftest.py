import shutil
import sys

import pytest

from tests.verify import stand_in


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    """kernels.cu, compiled for the CPU."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    return stand_in.compile_for_host(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def in_process(monkeypatch, request):
    """Stand-ins are patched into this process. test_workers.py runs the command itself, with real workers."""
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setattr("fpsim.verify.measuring.Worker", stand_in.InProcessWorker)
