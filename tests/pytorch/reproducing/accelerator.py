"""A stand-in for a GPU: a PrivateUse1 backend whose values stay in CPU memory and are computed by CPU kernels.

It shows whether code keeps its tensors on the right device, and says nothing of a real GPU's arithmetic. It is as
strict as CUDA about CPU tensors among its own, and can be like MPS: without float64, and with kernels that must
not be used. `install` cannot be undone.
"""

from contextlib import nullcontext
from functools import cached_property, partial

import torch
from torch.utils import backend_registration

NAME = "standin"
CPU = torch.device("cpu")
aten, KEYS = torch.ops.aten, torch._C.DispatchKey
# Their CPU kernels touch no values.
VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to")
INDEXING = ("index", "_index_put_impl_")
# On a GPU, the host waits for these: it needs a value, or the size of a result.
WAITING = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave", "_unique2")
# Beside those that are tagged as pointwise, these take a 0-d tensor from the CPU.
TAKING_SCALARS = ("fill_", "masked_fill_", "index_fill_", "floor_divide", "floor_divide_")
# Some versions of MPS get these wrong: on long integers, at NaN or at a bound.
WRONG_ON_MPS = ("sort", "topk", "_unique2", "relu", "relu_", "threshold", "threshold_backward", "hardtanh_backward")


class State:
    is_like_mps = False
    # Called with "kernel", "wait", "to host" or "to device", and the op's name.
    on_event = staticmethod(lambda kind, name: None)


class Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA. Its generator is never drawn from."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8, device=CPU)

    def set_rng_state(self, state, device=None):
        pass

    def device(self, index):
        return nullcontext()


def blank(dtype):
    return torch._C._acc.create_empty_tensor((0,), dtype)


def on_host(x):
    """A CPU tensor with the same memory."""
    memory = getattr(x.untyped_storage(), "memory", None)
    host = torch.empty(0, dtype=x.dtype, device=CPU)
    host.set_(torch.UntypedStorage() if memory is None else memory, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(host, x.is_conj())
    torch._C._set_neg(host, x.is_neg())
    return host


def on_device(host, into=None):
    """The reverse. The device's storage owns no memory, so it holds on to the CPU's."""
    if host.dtype in (torch.float64, torch.complex128) and State.is_like_mps:
        raise TypeError(f"Cannot convert a tensor to float64 dtype as {NAME} doesn't support float64")
    x, memory = blank(host.dtype) if into is None else into, host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), x.device, memory.nbytes())
    storage.memory = memory
    place = storage, host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset._op_dk(KEYS.CPU, x, *place)
    return x


class Kernel:
    def __init__(self, op):
        self.op, self.name = op, op.overloadpacket.__name__

    @cached_property
    def parameters(self):
        return {each.name: each for each in self.op._schema.arguments}

    @cached_property
    def takes_scalars(self):
        packet = getattr(aten, self.name.removesuffix("_"), self.op.overloadpacket)
        tags = [tag for overload in packet.overloads() for tag in getattr(packet, overload).tags]
        return self.name in TAKING_SCALARS or torch.Tag.pointwise in tags

    def check_stranger(self, name, x):
        """A CPU tensor among the arguments."""
        alias = self.parameters[name].alias_info
        is_written = alias is not None and alias.is_write
        if self.name == "copy_" or (self.name in INDEXING and (name == "indices" or (name == "values" and not x.ndim))):
            State.on_event("to host" if is_written else "to device", self.name)
        elif x.ndim or is_written or not self.takes_scalars:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} got {name} on cpu")

    def __call__(self, *args, **kwargs):
        if State.is_like_mps and self.name in WRONG_ON_MPS:
            raise RuntimeError(f"{self.op} cannot be trusted on {NAME}")
        pairs, op = {}, self.op

        def lowered(name, x):
            nonlocal op
            if isinstance(x, list):
                return [lowered(name, each) for each in x]
            if isinstance(x, torch.Generator):
                raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
            if not isinstance(x, torch.Tensor):
                if self.parameters[name].type == torch.TensorType.get():
                    op = self.op.overloadpacket  # Only another overload takes the number from Python.
                return CPU if isinstance(x, torch.device) else x
            if name == "indices" and self.name in INDEXING and x.dtype == torch.bool and not x.is_cpu:
                State.on_event("wait", self.name)
            if x.is_cpu:
                self.check_stranger(name, x)
                return x
            host = on_host(x)
            pairs[id(host)] = x, host
            return host

        def raised(host):
            if isinstance(host, list | tuple):
                return type(host)(map(raised, host))
            if not isinstance(host, torch.Tensor):
                return host
            return pairs[id(host)][0] if id(host) in pairs else host if self.name == "copy_" else on_device(host)

        State.on_event("wait" if self.name in WAITING else "kernel", self.name)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            args, kwargs = list(map(lowered, self.parameters, args)), {k: lowered(k, x) for k, x in kwargs.items()}
            results = op(*args, **kwargs)
            for x, host in pairs.values():
                if (x.shape, x.stride()) != (host.shape, host.stride()):
                    on_device(host, x)
            return raised(results)


def kernels(key):
    """Each op that has a CPU kernel gets one under this key. The library must be kept."""
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        has_kernel = name == "copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if has_kernel and full_name.startswith("aten::") and name != "_efficientzerotensor":
            op = getattr(getattr(aten, name), overload or "default")
            library.impl(op, partial(op._op_dk, KEYS.CPU) if name in VIEWS else Kernel(op), key)
    library.impl("_efficientzerotensor", torch.zeros, key)
    return library


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    State.libraries = kernels("PrivateUse1"), torch.library.Library("_", "IMPL")
    State.libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return torch.device(NAME)
