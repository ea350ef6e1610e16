"""The pictures of a sum's steps, of a format, and of error against condition hold the right numbers."""

import struct

import numpy as np
import pytest

import fpsim

pytest.importorskip("matplotlib")
X = fpsim.generate("normal", 100)


def test_the_steps_picture_has_each_addition_and_ends_at_each_seeds_error():
    result = fpsim.reduce(X, order="random", seed=3)
    trees, totals, errors = fpsim.plot(result.steps).axes
    marks = [line.get_label() for line in trees.lines]
    assert marks.count("a value") == len(X)
    assert (marks.count("rounded up"), marks.count("rounded down")) == (result.why.rounded_up, result.why.rounded_down)
    other = fpsim.reduce(X, order="random", seed=result.steps.rival.seed)
    assert [line.get_ydata()[-1] for line in totals.lines] == [result.value, other.value]
    assert [line.get_ydata()[-1] for line in errors.lines[:2]] == pytest.approx([result.error, other.error])


@pytest.mark.parametrize("order", ["random", "atomic", "block"])
def test_a_gpu_sums_timeline_ends_at_its_value_and_error(order):
    result = fpsim.reduce(fpsim.generate("normal", 5000), order=order)
    total, error = (axes.lines[0] for axes in fpsim.plot(result).axes[1:3])
    assert (total.get_xdata()[-1], total.get_ydata()[-1]) == (result.schedule.atomic_time.max(), result.value)
    assert error.get_ydata()[-1] == pytest.approx(result.error)


def test_one_warp_is_pictured_as_its_tree_and_its_runs_with_the_reason():
    marks = [line.get_label() for line in fpsim.plot(fpsim.reduce(X[:32], order="random")).axes[0].lines]
    assert marks.count("a value") == 32
    (axes,) = fpsim.plot(fpsim.ensemble(fpsim.reduce, X[:32], order="random", seeds=3)).axes
    assert "one warp has one order" in axes.get_title(loc="left") and not axes.patches


def test_a_long_error_path_keeps_its_extremes():
    result = fpsim.reduce(fpsim.generate("normal", 30_000))
    drawn, path = fpsim.plot(result).axes[0].lines[0].get_ydata(), np.cumsum(result.why.errors)
    assert len(drawn) < 5000 and (drawn.min(), drawn.max(), drawn[-1]) == (path.min(), path.max(), path[-1])


def test_explain_draws_the_bits_and_the_spacing():
    _, fields, doubling, whole = fpsim.plot(fpsim.explain("0.1")).axes
    digits = "".join(text.get_text() for text in fields.texts if len(text.get_text()) == 1)
    assert int(digits, 2) == struct.unpack("I", struct.pack("f", 0.1))[0]
    assert doubling.patches[0].get_data().values[-4:].tolist() == [0.5, 1, 2, 4]
    curve, dot = whole.lines[:2]
    assert 10 ** dot.get_xydata()[0] == pytest.approx([0.1, np.spacing(np.float32(0.1))])
    assert 10 ** curve.get_xydata()[[0, -1], 0] == pytest.approx([2.0**-149, 2.0**128], rel=1e-9, abs=0)


def test_conditioned_data_at_one_size_is_drawn_against_its_condition():
    data = ["conditioned:1e3", "conditioned:1e6"]
    study = fpsim.sweep(50, data=data, runs=2)
    figure = fpsim.plot(study)
    points, bound = figure.axes[0].lines[:2]
    assert sorted(map(tuple, points.get_xydata())) == sorted((row["condition"], row["forward_error"]) for row in study)
    assert (bound.get_ydata()[1:-1] > points.get_ydata()).all()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["sequential", "worst-case bound"]
    assert "exponent" not in str(study) and "forward" in str(study)


@pytest.mark.parametrize("options", [{"n": 0}, {"n": 2, "order": "exact", "data": "cancelling:1e30"}])
def test_a_sweep_with_no_error_says_so_in_its_legend(options, tmp_path):
    figure = fpsim.plot(fpsim.sweep(**{"data": "conditioned:1e3", **options}), tmp_path / "none.png")
    assert "1 with no error" in figure.legends[0].get_texts()[0].get_text()


def test_a_legend_names_only_bounds_that_are_drawn():
    figure = fpsim.plot(fpsim.sweep(50))
    assert len(figure.legends[0].get_texts()) == 3 and all(len(x.get_xdata()) == 2 for x in figure.axes[1].lines[1:])
    vacuous = fpsim.plot(fpsim.sweep([3000, 4000], format="e5m2"))
    assert len(vacuous.legends[0].get_texts()) == 1


def test_maps_of_very_different_errors_get_a_scale_each():
    a = X.reshape(10, 10)
    maps = fpsim.plot([fpsim.matmul(a, a, order=order) for order in ("tiled", "tensor-core")]).axes[:2]
    for axes in maps:
        assert axes.images[0].get_clim()[1] == np.abs(axes.images[0].get_array()).max()


def test_a_notebook_gets_a_picture_without_pyplot():
    assert fpsim.plot(fpsim.reduce([1.0, 2.0]))._repr_png_().startswith(b"\x89PNG")
