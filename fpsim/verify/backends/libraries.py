"""One class for each real library that fpsim compares itself with. Each takes and returns NumPy arrays.

Whatever a backend returns was computed by that library, never by the simulator.
"""

from __future__ import annotations

import importlib
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.approximate.tables import Tables
from fpsim.gpu.devices import DEVICES, NO_CUDA, WARP, Device
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, Format

DTYPES: dict[Format, Any] = {BINARY16: np.float16, BINARY32: np.float32, BINARY64: np.float64}


class Unavailable(Exception):
    """A backend, or one thing asked of it, cannot run here. The message says why."""


def import_library(module: str, name: str) -> Any:
    """A module, or Unavailable with whatever stopped it as the cause."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(module)
    except Exception as error:  # A broken CUDA installation can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            raise Unavailable(f"{name} is not installed") from None
        raise Unavailable(f"{name} is installed but does not load") from error


def device_of(gpu: dict[str, Any], tables: Tables | None = None) -> Device:
    """The model of a real GPU: its generation's preset, with its own limits."""
    # A higher capability is no promise of the same arithmetic: 12.0 has a native 8-bit mma.sync, which 10.0 emulates.
    preset = next((name for name, each in DEVICES.items() if each.capability == gpu["capability"] != NO_CUDA), None)
    if preset is None:
        major, minor = divmod(gpu["capability"], 10)
        raise Unavailable(f"measured, but there is no model of compute capability {major}.{minor} to judge it against")
    warps = gpu["threads_per_sm"] // WARP
    return Device(preset, sms=gpu["sms"], warps_per_sm=warps, blocks_per_sm=gpu.get("blocks_per_sm"), tables=tables)


class NumPyBackend:
    """NumPy on this machine. CuPy shares its interface, and so most of this code."""

    name = "numpy"

    def __init__(self) -> None:
        self.xp: Any = np
        self.version = str(np.__version__)
        self.gpu: dict[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        """What a recording says about where its outputs came from."""
        return {"name": self.name, "version": self.version, "machine": platform.machine(), "gpu": self.gpu}

    def synchronize(self) -> None:
        """Wait for the device. After a kernel has faulted, this raises every time."""

    def require(self, capability: int = 0, feature: str = "") -> None:
        """Raise Unavailable unless there is a GPU with at least the compute capability that `feature` needs."""
        if self.gpu is None:
            raise Unavailable("PyTorch finds no CUDA device")  # CuPy's backends do not load without one.
        if self.gpu["capability"] < capability:
            raise Unavailable(f"{self.gpu['name']} has no {feature}")

    def upload(self, values: Array) -> Any:
        return values

    def download(self, result: Any) -> Array:
        return np.asarray(result)

    def _typed(self, values: Array, storage: Format) -> Any:
        dtype = np.dtype(DTYPES[storage])
        return self.upload(values if values.dtype.itemsize == dtype.itemsize else values.astype(dtype))

    def reduce(self, values: Array, op: str, axis: int | None, storage: Format, accumulator: Format) -> Array | None:
        """The library's sum or mean, or None if it has no such dtype."""
        if storage not in DTYPES or accumulator not in DTYPES:
            return None
        dtype = None if storage == accumulator else DTYPES[accumulator]
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.download(getattr(self.xp, op)(self._typed(values, storage), axis=axis, dtype=dtype))

    def product(self, op: str | None, a: Array, b: Array, *, storage: Format) -> Array | None:
        """The library's dot or matmul, or None if it has no such function or dtype."""
        if op is None or storage not in DTYPES:
            return None
        with np.errstate(all="ignore"):
            return self.download(getattr(self.xp, op)(self._typed(a, storage), self._typed(b, storage)))

    def elementwise(self, op: str, operands: list[Array], fmt: Format) -> Array:
        """One operation in the library's own arithmetic. "convert" narrows a binary32 operand."""
        with np.errstate(all="ignore"):
            if op == "convert":
                return self.download(self.upload(operands[0]).astype(DTYPES[fmt]))
            name = {"sub": "subtract", "mul": "multiply", "div": "divide"}.get(op, op)
            return self.download(getattr(self.xp, name)(*(self._typed(x, fmt) for x in operands)))


class CuPyBackend(NumPyBackend):
    """CuPy on the current device, under CUDA or ROCm."""

    name = "cupy"

    def __init__(self) -> None:
        self.xp = cupy = import_library("cupy", "CuPy")
        self.version = str(cupy.__version__)
        try:
            runtime = cupy.cuda.runtime
            device = cupy.cuda.Device()
            properties = runtime.getDeviceProperties(device.id)
            # ROCm reports a compute capability too, and an MI250X's is an H100's.
            rocm = getattr(runtime, "is_hip", False)
            self.gpu = {
                "name": properties["name"].decode(),
                "capability": NO_CUDA if rocm else int(device.compute_capability),
                "sms": properties["multiProcessorCount"],
                "threads_per_sm": properties["maxThreadsPerMultiProcessor"],
                "blocks_per_sm": properties.get("maxBlocksPerMultiProcessor"),
                "clock_khz": properties.get("clockRate"),
                "driver": runtime.driverGetVersion(),
                "runtime": runtime.runtimeGetVersion(),
            }
            if rocm:
                self.gpu["architecture"] = properties["gcnArchName"].decode().partition(":")[0]
        except Exception as error:
            raise Unavailable("CuPy is installed but finds no CUDA driver or device") from error

    def synchronize(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    def upload(self, values: Array) -> Any:
        return self.xp.asarray(values.astype(values.dtype.newbyteorder("="), copy=False))

    def download(self, result: Any) -> Array:
        return np.asarray(self.xp.asnumpy(result))

    @contextmanager
    def accelerator(self, name: str) -> Iterator[None]:
        """Run with CUB or with no accelerator, as CUPY_ACCELERATORS would at import."""
        core = self.xp._core
        kinds = ("routine", "reduction")
        before = [getattr(core, f"get_{kind}_accelerators")() for kind in kinds]
        try:
            for kind in kinds:
                getattr(core, f"set_{kind}_accelerators")([] if name == "none" else [name])
            yield
        finally:
            for kind, accelerators in zip(kinds, before, strict=True):
                getattr(core, f"set_{kind}_accelerators")(accelerators)


class CudaBackend(CuPyBackend):
    """CuPy on an NVIDIA GPU."""

    def __init__(self) -> None:
        super().__init__()
        if self.gpu and self.gpu["capability"] == NO_CUDA:
            raise Unavailable("this CuPy is built for ROCm, and these checks are of NVIDIA's GPUs")


class RocmBackend(CuPyBackend):
    """CuPy on an AMD GPU."""

    name = "rocm"

    def __init__(self) -> None:
        super().__init__()
        if self.gpu and self.gpu["capability"] != NO_CUDA:
            raise Unavailable("this CuPy is built for CUDA, and these checks are of AMD's GPUs")


def torch_dtype(torch: Any, fmt: Format) -> Any:
    return getattr(torch, fmt.name.replace("binary", "float"))


def from_torch(tensor: Any) -> Array:
    """A tensor's values on the host. Half types come out as float32."""
    return np.asarray((tensor.float() if tensor.element_size() < 4 else tensor).cpu().numpy())


class TorchBackend(NumPyBackend):
    """PyTorch: its CPU arithmetic anywhere, and its CUDA kernels where there is a device."""

    name = "torch"
    device = "cuda"

    def __init__(self) -> None:
        self.xp = torch = import_library("torch", "PyTorch")
        self.version = str(torch.__version__)
        self.gpu = None
        if torch.cuda.is_available() and torch.version.cuda:
            properties = torch.cuda.get_device_properties(torch.cuda.current_device())
            self.gpu = {
                "name": properties.name,
                "capability": 10 * properties.major + properties.minor,
                "sms": properties.multi_processor_count,
                "threads_per_sm": properties.max_threads_per_multi_processor,
                "runtime": torch.version.cuda,
            }

    def describe(self) -> dict[str, Any]:
        """Its `devices` have, for each type, the first device of each kind and that kind's name."""
        cuda = self.xp.cuda
        names = [cuda.get_device_name(index) for index in range(cuda.device_count())]
        devices = {
            "cpu": {"cpu": f"the {platform.machine()} CPU"},
            "cuda": {f"cuda:{names.index(name)}": name for name in names},
            "mps": {"mps": "the Apple GPU"} if self.xp.backends.mps.is_available() else {},
        }
        return super().describe() | {"devices": devices}

    def synchronize(self) -> None:
        if self.gpu is not None:
            self.xp.cuda.synchronize()

    def _tensor(self, values: Array, fmt: Format, offset: int = 0) -> Any:
        """A contiguous tensor on the device, which starts `offset` elements into its allocation."""
        padded = self.xp.from_numpy(np.pad(values.ravel(), (offset, 0)))
        return padded.to(self.device, torch_dtype(self.xp, fmt))[offset:].view(values.shape)

    def download(self, result: Any) -> Array:
        return from_torch(result)

    def function(self, name: str, arguments: Array) -> Array:
        """The device's own binary32 exp, log or rsqrt."""
        return self.download(getattr(self.xp, name)(self._tensor(arguments, BINARY32)))

    def matrix_product(self, a: Array, b: Array, storage: Format, output: Format) -> Array:
        """cuBLAS's a @ b. An 8-bit `storage` is e4m3, which has a function of its own, and takes b by columns."""
        if storage == output:
            return self.download(self._tensor(a, storage) @ self._tensor(b, storage))
        left, right = (self._tensor(x, BINARY32).to(self.xp.float8_e4m3fn) for x in (a, b.T))
        one = self.xp.ones((), device=self.device)
        dtype = torch_dtype(self.xp, output)
        return self.download(self.xp._scaled_mm(left, right.T, scale_a=one, scale_b=one, out_dtype=dtype))

    def operation(self, op: str, inputs: list[Array], fmt: Format, axis: Any, offset: int, eps: float) -> list[Array]:
        """An operation's result on the device. layer_norm also gives the mean and the scale of each row.

        A backward op takes the incoming gradient last, and a name that ends in "_widened" asks for a binary32 result.
        """
        x, others = self._tensor(inputs[0], fmt, offset), [self._tensor(values, fmt) for values in inputs[1:]]
        return [self.download(part.detach()) for part in self._results(op, x, others, axis, eps)]

    def _results(self, op: str, x: Any, others: list[Any], axis: Any, eps: float) -> Any:
        torch, row = self.xp, x.shape[-1:]
        match op:
            case "layer_norm":
                return torch.native_layer_norm(x, row, *others, eps)
            case "rms_norm":
                return [torch.rms_norm(x, row, *others, eps)]
            case "layer_norm_backward" | "rms_norm_backward":
                leaves = [each.requires_grad_() for each in (x, *others[:-1])]
                y = getattr(torch, op.removesuffix("_backward"))(x, row, *leaves[1:], eps)
                return torch.autograd.grad(y, leaves, others[-1])
            case "softmax_backward" | "log_softmax_backward":
                return [getattr(torch.ops.aten, f"_{op}_data")(others[0], x, axis, x.dtype)]
            case "norm":
                return [torch.linalg.vector_norm(x, dim=axis)]
            case "foreach_norm":
                return [torch.stack(torch._foreach_norm(list(x)))]
            case "var" | "std":
                return [getattr(torch, op)(x, dim=axis, correction=0)]
        dtype = torch.float32 if op.endswith("_widened") else None
        return [getattr(torch, op.removesuffix("_widened"))(x, dim=axis, dtype=dtype)]

    def reduce(self, values: Array, op: str, axis: int | None, storage: Format, accumulator: Format) -> Array | None:
        self.require()
        return np.asarray(getattr(self.xp.from_numpy(values).cuda(), op)().cpu().numpy())

    def elementwise(self, op: str, operands: list[Array], fmt: Format) -> Array:
        tensors = [self.xp.from_numpy(x).to(torch_dtype(self.xp, fmt)) for x in operands]
        return np.asarray((tensors[0] if op == "convert" else getattr(self.xp, op)(*tensors)).float().numpy())


class JaxBackend(NumPyBackend):
    """JAX, on its CPU and on its first GPU."""

    name = "jax"

    def __init__(self) -> None:
        # It would otherwise take three quarters of the GPU's memory, which the other libraries need.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.xp = jax = import_library("jax", "JAX")
        self.version = str(jax.__version__)
        self.gpu = {"name": jax.devices()[0].device_kind} if jax.default_backend() == "gpu" else None


BACKENDS: dict[str, type[NumPyBackend]] = {
    backend.name: backend for backend in (NumPyBackend, CudaBackend, RocmBackend, TorchBackend, JaxBackend)
}
