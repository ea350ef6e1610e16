"""A sweep file from a release keeps all its rows, and one is reused only if it is what would be computed now."""

import shutil

import pytest

import fpsim
from fpsim.studies.sweep_rows import COLUMNS, read_rows
from tests.conftest import ROOT


@pytest.fixture
def released(tmp_path):
    def copy(version):
        return shutil.copy(ROOT / f"tests/samples/sweep-v{version}.csv", tmp_path / "rows.csv")

    return copy


@pytest.mark.parametrize(("version", "n", "fixed", "count"), [(1, 100, "kahan", 2), (2, 30_000, "pairwise", 6)])
def test_a_row_of_the_old_scheduler_is_kept_and_not_reused(released, version, n, fixed, count):
    before = read_rows(path := released(version))
    resumed, fresh = (fpsim.sweep(n, order=["random", fixed], csv=csv) for csv in (path, None))
    assert (len(before), resumed.resumed) == (count, 1)
    for old, new in zip(resumed.rows, fresh.rows, strict=True):
        assert old == {key: pytest.approx(x, rel=1e-12) if isinstance(x, float) else x for key, x in new.items()}
    after = read_rows(path)
    assert len(after) == count + 1 and all(row in after for row in before)
    assert path.read_text().startswith(",".join(COLUMNS) + "\n")
    assert fpsim.sweep(n, order=["random", fixed], csv=path).resumed == 2


def test_a_binary16_accumulator_stands_only_for_itself(released):
    options = {"op": "dot", "order": "tensor-core", "data": "uniform", "csv": released(2)}
    narrow, wide = fpsim.sweep(4096, format="binary16", **options), fpsim.sweep(4096, storage="binary16", **options)
    assert (narrow.resumed, wide.resumed) == (1, 0)
    assert narrow.rows[0]["forward_error"] > 100 * wide.rows[0]["forward_error"]


def test_a_row_that_would_now_be_refused_is_no_answer(released):
    with pytest.raises(fpsim.UnsupportedError, match="no model for norm"):
        fpsim.sweep(4096, op="norm", order="torch-cpu", csv=released(2))


def test_a_whole_last_row_needs_no_line_ending(released):
    rows = read_rows(path := released(2))
    path.write_bytes(path.read_bytes().rstrip())
    assert read_rows(path) == rows
