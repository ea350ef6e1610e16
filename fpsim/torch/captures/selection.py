"""Which operations a user wants captured."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fpsim.errors import InputError, quoted, whole_number
from fpsim.torch.captures import layout

# An unmodified training script would otherwise fill the disk.
DEFAULT_MAX_BYTES = 10 * 10**9
_LAST_STEP = 2**62


@dataclass(frozen=True)
class Selection:
    """Steps and modules, where None is all of them, and the size at which to stop."""

    steps: Collection[int] | None
    modules: tuple[str, ...] | None
    max_bytes: int

    def has_step(self, step: int) -> bool:
        """Whether a step is wanted."""
        return self.steps is None or step in self.steps

    def has_module(self, name: str) -> bool:
        """Whether a module matches a pattern, or is inside one that does."""
        if self.modules is None:
            return True
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in self.modules)


def select(steps: int | Iterable[int] | None, modules: str | Iterable[str] | None, max_bytes: int) -> Selection:
    """Check the arguments of `capture`."""
    return Selection(_steps(steps), _modules(modules), whole_number("max_bytes", max_bytes, 1, layout.FILE_BYTES // 2))


def _steps(steps: int | Iterable[int] | None) -> Collection[int] | None:
    if steps is None:
        return None
    if not isinstance(steps, Iterable):
        return range(whole_number("steps", steps, 1, _LAST_STEP))
    chosen = steps if isinstance(steps, range) else {whole_number("a step", step, 0, _LAST_STEP) for step in steps}
    if not chosen:
        raise InputError("steps is empty, so nothing would be captured")
    return chosen


def _modules(modules: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if modules is None:
        return None
    patterns = tuple(modules) if isinstance(modules, Iterable) and not isinstance(modules, str) else (modules,)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"modules must be names as in named_modules, such as 'encoder.*', not {quoted(modules)}")
    return patterns
