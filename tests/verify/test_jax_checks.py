"""The checks of `fpsim.jax.deterministic`. The CPU stands in for a GPU."""

import numpy as np
import pytest

from fpsim.verify.backends.libraries import JaxBackend, Unavailable
from fpsim.verify.checks import jax_scatters
from fpsim.verify.checks.cases import Remark

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.slow
CASES = [case | {"device": "cpu"} for cases in jax_scatters.GPU_ENTRIES.values() for case in cases]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']}-{case['format']}")
def test_the_transform_passes_and_plain_sums_fail(case, monkeypatch):
    assert jax_scatters.judge(case, jax_scatters.observe(JaxBackend(), case), {}) is None
    if case["op"] != "set":
        monkeypatch.setattr("fpsim.jax.deterministic", jax.jit)
        assert "differ" in jax_scatters.judge(case, jax_scatters.observe(JaxBackend(), case), {})


def test_timings_fail_only_if_the_result_varies():
    case = {"device": "cpu", "terms": 600}
    found = jax_scatters.observe_timings(JaxBackend(), case)
    remark = jax_scatters.judge_timings(case, found.ravel(), {})
    assert isinstance(remark, Remark) and remark.count("ms, 1 distinct") == 3
    varying = jax_scatters.judge_timings(case, (found + np.array([0, 1])).ravel(), {})
    assert not isinstance(varying, Remark) and "vary" in varying


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_with_no_gpu_it_is_not_run():
    with pytest.raises(Unavailable, match="JAX finds no GPU"):
        jax_scatters.observe(JaxBackend(), CASES[0] | {"device": "gpu"})
