"""The pin files catch accidents. `python -m tests.pinned` adds entries, and one is changed by hand, on purpose."""

from pathlib import Path

import pytest

import fpsim
from tests.pinned import golden, pinned, surface
from tests.pinned_extras import PARTS


def test_the_public_surface():
    assert surface().keys() == pinned("surface").keys()


@pytest.mark.slow
def test_seeds_give_the_same_bits():
    assert golden() == pinned("golden")


@pytest.mark.slow
@pytest.mark.parametrize(("library", "name"), PARTS)
def test_what_needs_an_optional_library(library, name):
    pytest.importorskip(library)
    assert PARTS[library, name]() == pinned(name, library)


def test_the_package_is_typed_and_no_module_shadows_a_function():
    assert (Path(fpsim.__file__).parent / "py.typed").exists()
    # By their files, since importing some needs an extra.
    files = list(Path(fpsim.__file__).parent.rglob("*.py"))
    modules = {name for path in files for name in (path.stem, path.parent.name)}
    assert modules & {*fpsim.__all__, *fpsim.ieee.__all__} == {"array", "ieee", "testing"}
    assert [name for name in dir(fpsim) if not name.startswith("_")] == sorted(fpsim.__all__)
