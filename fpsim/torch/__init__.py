"""Whole PyTorch models. Names load on first use, so that a capture can be read without PyTorch.

`captures/` records a run into a file, `audits/` judges each op in it, `comparison/` finds where two runs diverge,
`simulation/` runs a model with a GPU's arithmetic, and `reproducing/` with the same bits on every device. What each op
computes is in `lowering/`; start with `table.py`.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from fpsim.torch.audits.results import Audit
    from fpsim.torch.audits.whole_capture import audit
    from fpsim.torch.captures.capturing import capture
    from fpsim.torch.reproducing.mode import reproducible
    from fpsim.torch.simulation.mode import simulate
    from fpsim.torch.simulation.tolerances import tolerance

_HOMES = {
    "Audit": "audits.results",
    "audit": "audits.whole_capture",
    "capture": "captures.capturing",
    "reproducible": "reproducing.mode",
    "simulate": "simulation.mode",
    "tolerance": "simulation.tolerances",
}
__all__ = ["Audit", "audit", "capture", "reproducible", "simulate", "tolerance"]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fpsim.torch' has no attribute {name!r}")
        from fpsim.torch.extra import needing_torch

        with needing_torch():
            return getattr(_importlib.import_module(f"fpsim.torch.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
