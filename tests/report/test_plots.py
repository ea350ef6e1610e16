import numpy as np
import pytest

import fpsim
from fpsim import UnsupportedError
from tests.oracles import normal

pytest.importorskip("matplotlib")
X = normal(5000)


@pytest.mark.slow
def test_the_timeline_has_a_bar_for_each_block_and_a_mark_for_each_atomic():
    result = fpsim.reduce(X, order="random")
    bars, marks = fpsim.plot(result).axes[0].collections
    assert [path.vertices[:, 0].max() for path in bars.get_paths()] == result.schedule.block_end.tolist()
    assert len(marks.get_segments()) == 157


def test_the_histogram_counts_every_run():
    axes = fpsim.plot(fpsim.ensemble(fpsim.reduce, X, order="atomic", seeds=80)).axes[0]
    assert sum(bar.get_height() for bar in axes.patches) == 80


@pytest.mark.slow
@pytest.mark.parametrize(
    "subject",
    [
        lambda: [fpsim.explain(text) for text in ("0.1", "0", "inf", "nan", "1e-50", "(1e8 + 1) - 1e8")],
        lambda: fpsim.explain("6", arithmetic="e2m1"),
        lambda: [fpsim.reduce(X), fpsim.reduce([np.inf, 1]), fpsim.reduce([])],
        lambda: fpsim.ensemble(fpsim.reduce, [np.inf], seeds=2),
        lambda: [fpsim.matmul(X[:60].reshape(6, 10), X[:40].reshape(10, 4), order=o) for o in ("tiled", "tensor-core")],
        lambda: fpsim.launch(lambda w: None, grid=3, block=32),
        lambda: fpsim.sweep("10:1000", order=["pairwise", lambda x: x.sum()]),
        lambda: fpsim.sweep(10, data="const:0"),
        lambda: fpsim.train(steps=20),
        lambda: fpsim.train(steps=3, order="sequential"),
    ],
)
def test_pictures_are_saved(subject, tmp_path):
    fpsim.plot(subject(), tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_a_name_is_never_read_as_markup(tmp_path):
    def order(x):
        return x.sum()

    order.__name__ = r"_$\broken{$<b>"
    figure = fpsim.plot(fpsim.sweep(10, order=order), tmp_path / "picture.svg")
    assert figure.legends[0].get_texts()[0].get_text() == order.__name__
    assert "<b>" not in (tmp_path / "picture.svg").read_text()
    tree = fpsim.Tree(1, (), source='"]; evil [label="\\N\n')
    assert tree.to_dot().splitlines()[1] == r'  label="\"]; evil [label=\"\\N ";'


def test_what_has_no_picture_is_refused():
    with pytest.raises(UnsupportedError):
        fpsim.plot(3)
