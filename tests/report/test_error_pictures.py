"""Pictures and tables stay readable where bounds explode, nothing varies, or the operation is no sum."""

import numpy as np
import pytest

import fpsim
from fpsim.report.results.reports import report_text
from fpsim.report.results.result_sets import ResultSet

pytest.importorskip("matplotlib")
X = fpsim.generate("normal", 1000)


def ensembles(*orders):
    return [fpsim.ensemble(fpsim.reduce, X, order=order, seeds=8) for order in orders]


def test_vacuous_bounds_do_not_stretch_the_axis():
    study = fpsim.sweep([100, 30_000], format="binary16", data="uniform")
    assert study.rows[-1]["bound"] / study.rows[-1]["magnitude"] > 1e6
    low, high = fpsim.plot(study).axes[1].get_ylim()
    assert high < 10 and all(low < row["backward_error"] < high for row in study.rows)


def test_deterministic_orders_get_a_bar_as_long_as_their_error():
    runs = ensembles("sequential", "pairwise", "kahan")
    (axes,) = fpsim.plot(runs).axes
    assert [bar.get_width() for bar in axes.patches] == [each.first.ulps for each in runs]


def test_only_an_order_that_varies_gets_a_histogram():
    fixed, varying = fpsim.plot(ensembles("sequential", "shuffle")).axes
    assert not fixed.patches and sum(bar.get_height() for bar in varying.patches) == 8


def test_an_operation_that_is_no_sum_shows_no_nan():
    results = [fpsim.evaluate("softmax", X[:60].reshape(3, 20), order=order) for order in ("sequential", "pairwise")]
    for text in (str(results[0]), report_text(ResultSet("x", results))):
        assert "ULPs" in text and "nan" not in text.lower() and "inf" not in text
    assert np.isfinite(np.ma.filled(fpsim.plot(results).axes[0].images[0].get_array(), np.nan)).all()
    panels = fpsim.plot(fpsim.sweep([10, 30], op="softmax")).axes
    assert all(np.isfinite(line.get_ydata()).all() for axes in panels for line in axes.lines)
