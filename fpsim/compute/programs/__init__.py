"""The arrays that a NumPy-style function, or *program*, can run on. Open base.py first.

base.py imitates NumPy in terms of a few primitives, with help from numpy_primitives.py, numpy_composites.py and
einsum.py. Each subclass supplies the primitives: rounding.py simulates, double.py and precise.py compute the reference,
and traced.py checks it. simulation.py and layouts.py serve rounding.py, and reference.py chooses among the others.
"""
