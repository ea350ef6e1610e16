import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded and quick by default. HYPOTHESIS_PROFILE=fuzz searches far longer, from fresh seeds.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=150, derandomize=True, **_COMMON)
settings.register_profile("fuzz", max_examples=5_000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def reference_data():
    """A function from the name of a public data set to its folder. It skips the test if that is absent."""

    def folder(name):
        path = Path(os.environ.get("FPSIM_REFERENCE_DATA", ROOT.parent / "shared" / "data")) / name
        if not path.is_dir():
            pytest.skip(f"the {name} reference data is absent; set FPSIM_REFERENCE_DATA (see docs/models.md)")
        return path

    return folder
