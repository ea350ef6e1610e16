"""Which operations a user wants captured."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from fpsim.errors import InputError, quoted, whole_number
from fpsim.torch.captures import layout

# An unmodified training script would otherwise fill the disk.
DEFAULT_MAX_BYTES = 10 * 10**9
_LAST_STEP = 2**62


class Selection:
    """The arguments of `capture`, checked: steps and modules, where None is all of them, and the size to stop at."""

    def __init__(self, steps: int | Iterable[int] | None, modules: str | Iterable[str] | None, max_bytes: int) -> None:
        self.steps = None if steps is None else _steps(steps)
        self.modules = None if modules is None else _modules(modules)
        self.max_bytes = whole_number("max_bytes", max_bytes, 1, layout.FILE_BYTES // 2)

    def has_step(self, step: int) -> bool:
        """Whether a step is wanted."""
        return self.steps is None or step in self.steps

    def has_module(self, name: str) -> bool:
        """Whether a module matches a pattern, or is inside one that does."""
        if self.modules is None:
            return True
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in self.modules)


def _steps(steps: int | Iterable[int]) -> Collection[int]:
    if not isinstance(steps, Iterable):
        return range(whole_number("steps", steps, 1, _LAST_STEP))
    chosen = steps if isinstance(steps, range) else {whole_number("a step", step, 0, _LAST_STEP) for step in steps}
    if not chosen:
        raise InputError("steps is empty, so nothing would be captured")
    return chosen


def _modules(modules: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(modules) if isinstance(modules, Iterable) and not isinstance(modules, str) else (modules,)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"modules must be names as in named_modules, such as 'encoder.*', not {quoted(modules)}")
    return patterns
