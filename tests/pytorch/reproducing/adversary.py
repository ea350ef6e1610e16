"""A stand-in for a hostile but legal device: a dispatch mode that takes each liberty that some real device takes.

Enter it first, as in `with adversary(), reproducible():`, and the primitives run on it. It leaves alone what every
device must get right: a single addition or multiplication, integer operations, and any result that is exact.
"""

import math
import random
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# By the name of an op. A rule takes the device, the op's functional form and its arguments by name, and returns the
# result, or None to leave the call alone.
RULES = {}
FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cos cosh digamma elu erf erfc erfinv exp exp2 expm1 gelu hypot lgamma log
    log10 log1p log2 logit mish pow rsqrt sigmoid silu sin sinh softplus sqrt std tan tanh var _softmax _log_softmax
"""


def adversary(seed=0, float64=False):
    """The device, as a context manager. Without `float64` it is like Metal: no such type, and approximate division."""
    return Adversary(seed, float64)


class Adversary(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled under it, and hiding each call from the compiler is slow."""
        return False

    def __init__(self, seed, float64):
        super().__init__()
        self.float64 = float64
        # Its own streams, so that the program's draws stay as they are.
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def permutation(self, length):
        return torch.randperm(length, generator=self.generator)

    def coins(self, like):
        return torch.randint(2, like.shape, generator=self.generator, dtype=torch.bool)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_composite(op):
            _push_mode(self)
            try:
                return op._op_dk(COMPOSITE, *args, **kwargs)
            finally:
                _pop_mode()
        result = self.changed(op, args, kwargs) if name_of(op) in RULES else None
        if result is None:
            result = op(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        if not self.float64 and any(getattr(each, "dtype", None) is torch.float64 for each in results):
            raise TypeError(f"{op} made a float64 tensor, and the adversary has no float64")
        return result

    def changed(self, op, args, kwargs):
        """What the op's rule gives, written where an in-place or `out=` form writes it."""
        parameters = op._schema.arguments
        given = {each.name: each.default_value for each in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if any(torch.is_tensor(x) and (not x.numel() or x.is_meta or x.is_complex()) for x in args):
            return None
        outs = [given.pop(each.name) for each in parameters if each.is_out]
        result = RULES[name_of(op)](self, getattr(aten, name_of(op)), given)
        if result is None or not op._schema.is_mutable:
            return result
        if not outs:
            return args[0].copy_(result)
        if len(outs) == 1:
            return outs[0].resize_(result.shape).copy_(result)
        return tuple(out.resize_(part.shape).copy_(part) for out, part in zip(outs, result, strict=True))


@cache
def name_of(op):
    return op.overloadpacket.__name__.removesuffix("_") if op.namespace == "aten" else None


@cache
def is_composite(op):
    """Beneath another mode, ops such as `matmul` and `to` arrive whole."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and has_kernel(name, COMPOSITE) and not has_kernel(name, "CPU")


def rule(names):
    def register(function):
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def cut(x):
    """A float32 with only the bits of a bfloat16, as a tensor core may read it."""
    if x.dtype != torch.float32:
        return x
    return torch.where(x.isnan(), x, (x.view(torch.int32) & -(2**16)).view(torch.float32))


def product(device, a, b):
    if b.dim() == 1:
        return product(device, a, b[:, None]).squeeze(-1)
    order = device.permutation(a.shape[-1])
    parts = order.tensor_split(device.random.randint(1, min(3, len(order))))
    partials = [cut(a).index_select(-1, part) @ cut(b).index_select(-2, part) for part in parts]
    return sum(partials[1:], partials[0])


@rule("mm bmm mv dot")
def multiply(device, op, given):
    a, b = filter(torch.is_tensor, given.values())
    return product(device, a, b) if is_float(a) else None


@rule("addmm baddbmm addmv")
def multiply_and_add(device, op, given):
    addend, a, b = filter(torch.is_tensor, given.values())
    if not is_float(a):
        return None
    total = product(device, a, b) * given["alpha"]
    return total + addend * given["beta"] if given["beta"] else total


@rule("convolution")
def convolve(device, op, given):
    return op(**given | {"input": cut(given["input"]), "weight": cut(given["weight"])})


@rule("sum nansum mean prod linalg_vector_norm")
def reduce_in_another_order(device, op, given):
    x, dims = given["self"], given.get("dim")
    if not is_float(x) or not x.dim():
        return None
    for dim in [dims] if isinstance(dims, int) else dims or range(x.dim()):
        x = x.index_select(dim, device.permutation(x.shape[dim]))
    return op(**given | {"self": x})


@rule("cumsum cumprod")
def scan_in_two_blocks(device, op, given):
    x, dim = given["self"], given["dim"]
    if not is_float(x) or not x.dim() or x.shape[dim] < 2:
        return None
    blocks = x.tensor_split([device.random.randrange(1, x.shape[dim])], dim)
    first, second = (op(**given | {"self": block}) for block in blocks)
    carry = first.narrow(dim, -1, 1)
    return torch.cat([first, second + carry if op is aten.cumsum else second * carry], dim)


def write_order(device, length, *, accumulates):
    """A CPU lets the last write win. Here the first does, and additions come in any order."""
    return device.permutation(length) if accumulates else torch.arange(length).flip(0)


@rule("scatter scatter_add scatter_reduce")
def scatter(device, op, given):
    index, dim = given["index"], given["dim"]
    if "src" not in given or not index.dim():
        return None
    order = write_order(device, index.shape[dim], accumulates=op is aten.scatter_add or "reduce" in given)
    return op(**given | {"index": index.index_select(dim, order), "src": given["src"].index_select(dim, order)})


@rule("index_add index_copy")
def write_slices(device, op, given):
    index, source = given["index"], given["source"]
    if not index.dim() or not source.dim():
        return None
    order = write_order(device, len(index), accumulates=op is aten.index_add)
    return op(**given | {"index": index[order], "source": source.index_select(given["dim"], order)})


@rule("index_put")
def write_elements(device, op, given):
    x, accumulates = given["self"], given["accumulate"]
    places = aten.index(torch.arange(x.numel()).view(x.shape), given["indices"])
    values = given["values"]
    values = values.reshape(values.shape[max(values.dim() - places.dim(), 0) :]).expand(places.shape)
    order = write_order(device, places.numel(), accumulates=accumulates)
    return op(x.flatten(), [places.flatten()[order]], values.flatten()[order], accumulates).view(x.shape)


@rule("embedding_dense_backward")
def add_rows(device, op, given):
    indices, rows = given["indices"].flatten(), given["grad_output"]
    order = device.permutation(len(indices))
    return op(**given | {"indices": indices[order], "grad_output": rows.reshape(len(indices), -1)[order]})


def widened(given):
    return {name: x.double() if torch.is_tensor(x) else x for name, x in given.items()}


@rule(FUNCTIONS)
def move_by_an_ulp(device, op, given):
    result = op(**given)
    if not is_float(result):
        return None
    if result.dtype == torch.float64:
        # Nothing wider can tell, so a result that is as short as a float32 counts as exact.
        exact = result.float() == result
    else:
        wide = op(**widened(given))
        result = wide.to(result.dtype)
        exact = result == wide
    moved = result.nextafter(torch.where(device.coins(result), math.inf, -math.inf).to(result.dtype))
    return torch.where(exact | (result == 0) | ~result.isfinite() | ~moved.isfinite(), result, moved)


@rule("div reciprocal")
def divide(device, op, given):
    x, divisor = given["self"], given.get("other")
    if given.get("rounding_mode"):
        return None
    if is_float(x) and isinstance(divisor, int | float):
        return x * torch.tensor(divisor, dtype=torch.promote_types(x.dtype, torch.float32)).reciprocal().item()
    return None if device.float64 else move_by_an_ulp(device, op, given)


@rule("add sub rsub addcmul addcdiv lerp")
def fuse(device, op, given):
    """Some elements round only once, as where a compiler fuses the vector loop and not its tail."""
    if given.get("alpha") == 1:
        return None
    result = op(**given)
    if result.dtype != torch.float32:
        return result
    rounded = {name: torch.tensor(x).item() if isinstance(x, float) else x for name, x in given.items()}
    x, other, alpha = (given.get(name) for name in ("self", "other", "alpha"))
    if op in (aten.add, aten.sub):
        result = op(x, other * alpha)
    return torch.where(device.coins(result), op(**widened(rounded)).float(), result)


@rule("argmax argmin max min topk sort")
def prefer_the_last_tie(device, op, given):
    x, dim = given["self"], given.get("dim")
    if "dim" not in given or given.get("stable") or not x.dim():
        return None
    last = (x.numel() if dim is None else x.shape[dim]) - 1
    found = op(**given | {"self": x.flip(list(range(x.dim())) if dim is None else [dim])})
    return last - found if torch.is_tensor(found) else (found[0], last - found[1])


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def pool_from_the_end(device, op, given):
    values, indices = op(**given)
    x, axes = given["self"], list(range(-2 if op is aten.max_pool2d_with_indices else -3, 0))
    options = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]
    kernel, stride, padding, dilation = ((each * 3)[: len(axes)] for each in map(list, options))
    # Padded to where the last window ends, a flipped image has the same windows.
    pads = []
    for axis in reversed(axes):
        span = (values.shape[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1
        pads += [padding[axis], span - x.shape[axis] - padding[axis]]
    image = x.shape[axes[0] :]
    places = aten.constant_pad_nd(torch.arange(image.numel()).view(image), pads, -1).flip(axes)
    flipped = aten.constant_pad_nd(x, pads, -math.inf if is_float(x) else torch.iinfo(x.dtype).min).flip(axes)
    last = places.flatten()[op(flipped, kernel, stride, 0, dilation)[1]].flip(axes)
    return values, torch.where(last < 0, indices, last)


@rule("_to_copy copy")
def saturate(device, op, given):
    x, dtype = (given["src"], given["self"].dtype) if op is aten.copy else (given["self"], given["dtype"])
    if not is_float(x) or dtype in (None, torch.bool) or dtype.is_floating_point or dtype.is_complex:
        return None
    limits, (least, most) = torch.iinfo(dtype), x.aminmax()
    if limits.min <= least.item() and most.item() <= limits.max:
        return None
    wide, integers = x.double(), x.nan_to_num(0, 0, 0).to(dtype)
    return integers.masked_fill(wide >= float(limits.max), limits.max).masked_fill(
        wide <= float(limits.min), limits.min
    )
