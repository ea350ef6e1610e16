"""Stores the PTX of triton_kernels.py in kernels/, so that those kernels are tested with no compiler."""

import re
from pathlib import Path

FOLDER = Path(__file__).with_name("kernels")
# Each kernel's run-time parameters, its constants and its warps. Pointers and "i32:16" are multiples of 16.
STORED = {
    "softmax": ("*fp32 *fp32 i32 i32", {"TILE": 256}, 4),
    "layer_norm": ("*fp16 *fp16 *fp16 *fp16 i32 fp32", {"TILE": 128}, 2),
    "matmul": ("*fp32 *fp16 *fp16 i32:16 i32:16 i32:16", {"TILE": 32, "DEPTH": 32}, 4),
    "attention": ("*fp16 *fp16 *fp16 *fp16 i32:16 fp32", {"WIDTH": 16, "TILE": 32}, 2),
    "atomic_sum": ("*fp32 *fp32 i32", {"TILE": 64}, 2),
    "scale_unmasked": ("*fp32 *fp32 fp32", {"TILE": 64}, 2),
    "racing_sum": ("*fp32 *fp32", {"TILE": 32}, 1),
}


def compiled(name):
    import triton
    from triton.backends.compiler import GPUTarget

    from tests.ptx import triton_kernels

    kernel = getattr(triton_kernels, name)
    types, constants, warps = STORED[name]
    kinds = [*types.split(), *["constexpr"] * len(constants)]
    signature = {parameter: kind.removesuffix(":16") for parameter, kind in zip(kernel.arg_names, kinds, strict=True)}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds) if re.search(r"^\*|:16", kind)}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "enable_fp_fusion": True})


def portable(ptx):
    """The code and its line numbers, without the comments, folders and debugger's sections that spell paths."""
    code = re.sub(r"//(?! (begin|end) inline asm).*", "", ptx.partition("\t.section")[0])
    code = re.sub(r'(\.file\s+\d+ ")[^"]*/', r"\1", code)
    return "".join(f"{' '.join(line.split())}\n" for line in code.splitlines() if line.strip())


if __name__ == "__main__":
    for name in STORED:
        kernel = compiled(name)
        header = f"// {name} of triton_kernels.py. Dynamic shared memory: {kernel.metadata.shared} bytes.\n"
        (FOLDER / f"triton_{name}.ptx").write_text(header + portable(kernel.asm["ptx"]))
