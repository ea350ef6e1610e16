"""The scalar arithmetic on arrays: values in, a float32 or float64 array out, bit for bit the same."""

from fpsim.array.elementwise import add, div, fma, mul, sqrt, sub

__all__ = ["add", "div", "fma", "mul", "sqrt", "sub"]
