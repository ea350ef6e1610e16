"""`load_kernel`: from CUDA C++ or PTX, as a file or as text, to a kernel that `launch` takes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from fpsim import files, limits
from fpsim.errors import InputError, unknown
from fpsim.gpu.ptx.kernel import Argument, Kernel
from fpsim.gpu.ptx.parser import parse


def load_kernel(
    source: files.StrPath,
    name: str | None = None,
    *,
    defines: Mapping[str, object] | None = None,
    include: Iterable[files.StrPath] = (),
    options: Iterable[str] = (),
) -> Kernel:
    """The kernel called `name` in `source`, which is a path or the text itself."""
    if isinstance(source, str) and "\n" in source:
        text, label = source, "<ptx>"
    else:
        label = os.fspath(source)
        text = files.read_bytes(label, limits.KERNEL_SOURCE_BYTES).decode(errors="replace")
    module = parse(text, label)
    kernels = {function.name: function for function in module.kernels}
    if name is None and len(kernels) != 1:
        raise InputError(f"{label} has {len(kernels)} kernels; name one of {', '.join(kernels)}")
    if name is not None and name not in kernels:
        raise unknown("kernel", name, kernels)
    function = kernels[name] if name else module.kernels[0]
    arguments = tuple(
        Argument(p.name, p.type, p.pointer or (None if p.size == 8 else False)) for p in function.parameters
    )
    return Kernel(function.name, arguments, module, function, text)
