"""Predict, explain and fix floating-point differences between CPUs and GPUs, bit for bit.

Names load on first use, so that `fpsim explain` starts without NumPy.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from fpsim import array, ieee, testing
    from fpsim import torch as torch
    from fpsim import triton as triton
    from fpsim.array.elementwise import quantize
    from fpsim.compute.evaluation import evaluate
    from fpsim.compute.reductions import dot, matmul, reduce, scatter_add, trace
    from fpsim.compute.result import Result
    from fpsim.compute.simulated_array import SimulatedArray, asarray
    from fpsim.data.generators import generate
    from fpsim.diagnosis.diagnosing import diagnose
    from fpsim.diagnosis.findings import Diagnosis
    from fpsim.errors import (
        FpsimError,
        InputError,
        KernelError,
        NoFixedOrderError,
        NotReproducibleError,
        RaceWarning,
        UnsupportedError,
    )
    from fpsim.explaining.explanation import Explanation, explain
    from fpsim.gpu.devices import Device
    from fpsim.gpu.launching import Launch, launch
    from fpsim.gpu.machine.schedule import Schedule
    from fpsim.gpu.ptx.kernel import Kernel
    from fpsim.gpu.ptx.loading import load_kernel
    from fpsim.gpu.ptx.tensor_maps import TensorMap
    from fpsim.gpu.unwritten import Unwritten
    from fpsim.ieee import Arithmetic, Flags, Format
    from fpsim.matrix_units.tensor_core import TensorCore
    from fpsim.report.pictures.plotting import plot
    from fpsim.studies.ensembles import Ensemble, ensemble
    from fpsim.studies.sweeps import Sweep, sweep
    from fpsim.studies.training import Training, train
    from fpsim.trees.revealing import reveal
    from fpsim.trees.tree import Tree

_HOMES = {
    "array.elementwise": "quantize",
    "matrix_units.tensor_core": "TensorCore",
    "compute.evaluation": "evaluate",
    "compute.reductions": "dot matmul reduce scatter_add trace",
    "compute.result": "Result",
    "compute.simulated_array": "SimulatedArray asarray",
    "data.generators": "generate",
    "errors": "FpsimError InputError KernelError NoFixedOrderError NotReproducibleError RaceWarning UnsupportedError",
    "gpu.devices": "Device",
    "gpu.launching": "Launch launch",
    "gpu.machine.schedule": "Schedule",
    "gpu.ptx.kernel": "Kernel",
    "gpu.ptx.loading": "load_kernel",
    "gpu.ptx.tensor_maps": "TensorMap",
    "gpu.unwritten": "Unwritten",
    "ieee": "Arithmetic Flags Format",
    "explaining.explanation": "Explanation explain",
    "trees.revealing": "reveal",
    "trees.tree": "Tree",
    "report.pictures.plotting": "plot",
    "diagnosis.diagnosing": "diagnose",
    "diagnosis.findings": "Diagnosis",
    "studies.ensembles": "Ensemble ensemble",
    "studies.sweeps": "Sweep sweep",
    "studies.training": "Training train",
}

__all__ = [
    "Arithmetic", "Device", "Diagnosis", "Ensemble", "Explanation", "Flags", "Format", "FpsimError", "InputError",
    "Kernel", "KernelError", "Launch", "NoFixedOrderError", "NotReproducibleError", "RaceWarning", "Result",
    "Schedule", "SimulatedArray", "Sweep", "TensorCore", "TensorMap", "Training", "Tree", "UnsupportedError",
    "Unwritten", "array", "asarray", "diagnose", "dot", "ensemble", "evaluate", "explain", "generate", "ieee", "launch",
    "load_kernel", "matmul", "plot", "quantize", "reduce", "reveal", "scatter_add", "sweep", "testing", "trace",
    "train",
]  # fmt: skip

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("array", "ieee", "jax", "testing", "torch", "triton"):
            return _importlib.import_module(f"fpsim.{name}")
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"fpsim.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'fpsim' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
