"""`load_kernel`: from CUDA C++ or PTX, as a file or as text, to a kernel that `launch` takes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from fpsim import files, limits
from fpsim.errors import InputError, quoted
from fpsim.gpu.devices import Device, as_device, require_cuda
from fpsim.gpu.ptx.compiling.compiler_options import split_options
from fpsim.gpu.ptx.compiling.compilers import CompileError, CudaSource, compile_cuda
from fpsim.gpu.ptx.compiling.declarations import with_declared_variables
from fpsim.gpu.ptx.compiling.mangling import demangle, parameters_of_argument
from fpsim.gpu.ptx.compiling.signatures import arguments, choose_kernel, definitions, plain_name
from fpsim.gpu.ptx.kernel import Kernel, Origin
from fpsim.gpu.ptx.parsing.parser import parse
from fpsim.gpu.ptx.parsing.syntax import Function
from fpsim.gpu.ptx.passes.contraction import contract

_CUDA_TEXT = "<cuda>"
_PTX_TEXT = "<ptx>"
_NOT_A_PATH = re.compile(r"\n|__global__\s|\.version\s")
_STARTS_AS_PTX = re.compile(r"(?:\s|//[^\n]*|/\*.*?\*/)*+\.(?:version|target)\b", re.DOTALL)
_FMAD = re.compile(r"--?fmad[= ](true|false)")
_LITERAL_OR_COMMENT = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*+\1|/\*.*?\*/|//.*""")

# Put after the source, this has the compiler find a kernel by its C++ name, and instantiate it if it is a template.
# The PTX then has a variable whose value is the kernel's symbol and whose own mangled name spells the kernel's type,
# even for an `extern "C"` kernel with typedefs and macros in its parameters.
_REQUEST_FILE = "<name>"
_REQUEST = """

#line 1 "{file}"
template <class fpsim_type> __device__ fpsim_type fpsim_kernel = &{name};
template __device__ decltype(&{name}) fpsim_kernel<decltype(&{name})>;
"""
_ANSWER = re.compile(r"^.* (_Z12fpsim_kernel\w+) = ([\w$]+);", re.MULTILINE)
# In the same way, this variable's mangled name spells the type of a pointer to the variable `name`.
_TYPE_REQUEST = """

template <class fpsim_type> __device__ fpsim_type fpsim_variable = nullptr;
using fpsim_pointer = decltype(&{name});
template __device__ void (*fpsim_variable<void (*)(fpsim_pointer)>)(fpsim_pointer);
"""
_TYPE_ANSWER = re.compile(r"\b_Z14fpsim_variable\w+")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_CPP_NAME = re.compile(r"[\w:]+\s*(<[^;{}#\n]*>)?")


def load_kernel(
    source: files.StrPath,
    name: str | None = None,
    *,
    defines: Mapping[str, object] | None = None,
    include: Iterable[files.StrPath] = (),
    options: Iterable[str] = (),
    device: str | Device = "h100",
) -> Kernel:
    """A kernel for `launch`, from CUDA C++ or PTX. `source` is a path or the text itself.

    `name` may be left out where there is one kernel, and gives a template its arguments: `"sum<float, 256>"`. `defines`
    are macros, `include` has folders to search after the file's own, and `options` go to the compiler. Unless they
    choose an architecture, CUDA C++ is compiled for `device`, and again if it is launched on another.

    Returns a Kernel. Raises InputError if the source does not compile, if no compiler is installed, or if `name` does
    not pick one kernel.
    """
    if not (name is None or isinstance(name, str)):
        raise InputError(f"a kernel's name must be a string, not {quoted(name)}")
    text, path = _read(source)
    macros = _macros(defines)
    flags = _strings("options", options)
    folders = _strings("include", include)
    if _STARTS_AS_PTX.match(text) or (path or "").lower().endswith(".ptx"):
        if macros or folders or _FMAD.sub("", " ".join(flags)).strip():
            raise InputError("PTX is already compiled: it takes no defines, no include and no option but --fmad")
        return _kernel(text, path or _PTX_TEXT, name, flags)
    for folder in folders:
        if not os.path.isdir(folder):
            raise InputError(f"cannot include {files.plain_text(folder)}: it is not a folder")
    beside = os.path.dirname(path or "") or os.curdir
    target = as_device(device)
    require_cuda(target, "CUDA C++")
    cuda = CudaSource(text, path or _CUDA_TEXT, macros, [beside, *folders], flags, target.capability)
    return replace(_compiled(cuda, name), _origin=Origin(cuda, name))


def for_device(kernel: Kernel, device: Device) -> Kernel:
    """The kernel as `device` runs it. One from CUDA C++ is compiled again if that is another architecture."""
    origin = kernel._origin
    if origin is None or origin.source.chooses_architecture or origin.source.capability == device.capability:
        return kernel
    require_cuda(device, "CUDA C++")
    try:
        return _compiled_again(kernel, device.capability)
    except InputError as error:
        raise type(error)(f"compiling {kernel.name} again for {device}: {error}") from None


@lru_cache(maxsize=32)
def _compiled_again(kernel: Kernel, capability: int) -> Kernel:
    assert kernel._origin is not None
    source, name = replace(kernel._origin.source, capability=capability), kernel._origin.name
    return replace(_compiled(source, name), _origin=Origin(source, name))


@lru_cache(maxsize=256)
def pointer_to_variable(kernel: Kernel, name: str) -> str | None:
    """The C++ type of `&name`, such as `float (*) [16]`, if the kernel has a source in which that name is visible."""
    if kernel._origin is None or not _CPP_NAME.fullmatch(name):
        return None
    source = kernel._origin.source
    try:
        answer = _TYPE_ANSWER.search(compile_cuda(replace(source, text=source.text + _TYPE_REQUEST.format(name=name))))
    except CompileError:
        return None
    types = answer and parameters_of_argument(answer[0])
    return types[0] if types else None


def _read(source: files.StrPath) -> tuple[str, str | None]:
    """The text, and its path if it has one."""
    if isinstance(source, str) and _NOT_A_PATH.search(source) and not os.path.isfile(source):
        limits.check("characters in a kernel's source", len(source), limits.KERNEL_SOURCE_BYTES)
        text, path = source, None
    elif isinstance(source, str | os.PathLike) and "\0" not in os.fspath(source):
        path = os.fspath(source)
        text = files.read_text(path, limits.KERNEL_SOURCE_BYTES)
    else:
        raise InputError(f"a kernel's source must be a path or text, not {quoted(source)}")
    text = text.removeprefix("\ufeff").rstrip("\0")
    if "\0" in text:
        shown = files.plain_text(path or "the source")
        raise InputError(f"{shown} is not text in UTF-8, or in UTF-16 with a BOM: fpsim reads no compiled binary")
    return re.sub(r"\r\n?", "\n", text), path


def _strings(what: str, given: Iterable[files.StrPath]) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in items:
        if not isinstance(item, str | os.PathLike) or "\0" in os.fspath(item):
            raise InputError(f"{what} must be a list of strings, and has {quoted(item)}")
    return [os.fspath(item) for item in items]


def _macros(defines: Mapping[str, object] | None) -> dict[str, str]:
    """Each macro's text. True and False are 1 and 0, and None is 1, as for a `-D` with no value."""
    if not (defines is None or isinstance(defines, Mapping)):
        raise InputError(f"defines must be a dict such as {{'TILE': 16}}, not {quoted(defines)}")
    macros = {}
    for macro, value in (defines or {}).items():
        text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
        runs_on = text.rstrip().endswith("\\") or "/*" in _LITERAL_OR_COMMENT.sub(" ", text)
        if runs_on or not (str(macro).isidentifier() and text.isprintable()):
            raise InputError(f"cannot define {quoted(macro)} as {quoted(value)}")
        macros[macro] = text
    return macros


def _compiled(source: CudaSource, name: str | None) -> Kernel:
    """Ask the compiler for the kernel by name. Where that name is not enough, choose among all that it compiles."""
    written = list(dict.fromkeys(kernel for kernel, _ in definitions(source.text)))
    wanted = written[0] if name is None and len(written) == 1 else name
    refusal = None
    if wanted is not None and _CPP_NAME.fullmatch(wanted):
        try:
            return _requested(source, wanted)
        except CompileError as error:
            if error.file != _REQUEST_FILE and "<" in wanted:
                raise
            refusal = error
    ptx = compile_cuda(source)
    module = parse(ptx, source.name)
    compiled = {plain_name(demangle(kernel.name).name) for kernel in module.kernels}
    left_out = [kernel for kernel in written if kernel not in compiled]
    try:
        symbol = choose_kernel(module, name).name
    except InputError as error:
        if refusal and name and "<" in name and plain_name(name) in written:
            cause = str(refusal).partition(": ")[2]
            raise InputError(f"{source.label}: cannot instantiate {name}: {cause}") from None
        if left_out:
            raise InputError(f"{error}; a template needs its arguments: {'<...>, '.join(left_out)}<...>") from None
        raise
    if symbol != wanted and demangle(symbol).parameters is None and symbol.isidentifier():
        with suppress(CompileError):
            return _requested(source, symbol)
    return _kernel(ptx, f"PTX of {source.name}", symbol, source.options, source)


def _requested(source: CudaSource, name: str) -> Kernel:
    request = _REQUEST.format(file=_REQUEST_FILE, name=name)
    ptx = compile_cuda(replace(source, text=source.text + request))
    answer = _ANSWER.search(ptx)
    if answer is None or not re.search(rf"\.entry {re.escape(answer[2])}\b", ptx):
        raise CompileError(f"{source.label}: {name} is not a __global__ function")
    types = parameters_of_argument(answer[1])
    ptx = ptx.replace(answer[0], "")
    return _kernel(ptx, f"PTX of {source.name}", answer[2], source.options, source, types)


def _header_of(kernel: Function) -> str:
    """The text of the included file that defines a kernel, for its parameters' names."""
    location = next((item.location for item in kernel.body if item.location), None)
    if location is None or not os.path.isfile(location.file):
        return ""
    with suppress(InputError):
        return files.read_text(location.file, limits.KERNEL_SOURCE_BYTES)
    return ""


def _with_own_headers(source: CudaSource) -> str:
    """The source's text, and that of the headers which it includes from the user's folders."""
    texts, seen = [(source.text, os.path.dirname(source.name))], set()
    for text, beside in texts:
        for header in _INCLUDE.findall(text):
            paths = (os.path.realpath(os.path.join(folder, header)) for folder in (beside, *source.folders))
            path = next(filter(os.path.isfile, paths), None)
            if path is not None and path not in seen:
                seen.add(path)
                with suppress(InputError):
                    texts.append((files.read_text(path, limits.KERNEL_SOURCE_BYTES), os.path.dirname(path)))
    return ";\n".join(text for text, _ in texts)


def _kernel(
    ptx: str,
    label: str,
    name: str | None,
    options: Iterable[str],
    source: CudaSource | None = None,
    types: tuple[str, ...] | None = None,
) -> Kernel:
    module, cuda = parse(ptx, label), ""
    if source is not None:
        module, cuda = with_declared_variables(module, _with_own_headers(source)), source.text
    symbol = choose_kernel(module, name).name
    if not module.debug and _FMAD.findall(" ".join(split_options(options)[1]))[-1:] != ["false"]:
        module = replace(module, functions={key: contract(function) for key, function in module.functions.items()})
    function = module.functions[symbol]
    if cuda and not any(written == plain_name(demangle(symbol).name) for written, _ in definitions(cuda)):
        cuda = _header_of(function)
    return Kernel(demangle(symbol).name, arguments(function, types, cuda), module, function, ptx)
