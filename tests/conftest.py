import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded and quick by default. HYPOTHESIS_PROFILE=fuzz searches far longer, from fresh seeds.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=150, derandomize=True, **_COMMON)
settings.register_profile("fuzz", max_examples=5_000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Each core has a worker already, so a library's own threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

ROOT = Path(__file__).resolve().parent.parent
# Libraries whose tests may not skip, as a skip's reason spells them. CI names the heavy ones that it installs.
REQUIRED = os.environ.get("FPSIM_TESTS_REQUIRE", "").split()


def pytest_collection_finish():
    """PyTorch, JAX and the collected tests are a million objects, which each full collection would walk again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def _failed_if_required(report):
    if report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if any(name in reason.lower() for name in REQUIRED) and "reference data is absent" not in reason:
            report.outcome, report.longrepr = "failed", f"a required library is missing. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_required((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_required((yield))


@pytest.fixture(scope="session")
def reference_data():
    """A function from the name of a public data set to its folder. It skips the test if that is absent."""

    def folder(name):
        path = Path(os.environ.get("FPSIM_REFERENCE_DATA", ROOT.parent / "shared" / "data")) / name
        if not path.is_dir():
            pytest.skip(f"the {name} reference data is absent; set FPSIM_REFERENCE_DATA (see docs/evidence/models.md)")
        return path

    return folder


@pytest.fixture(params=["plain", "numba"])
def loops(request):
    """Runs a test twice: with no loop compiled, and with every one."""
    from fpsim.array.compiled.loader import forced

    if request.param == "numba":
        pytest.importorskip("numba")
    with forced(request.param == "numba"):
        yield request.param
