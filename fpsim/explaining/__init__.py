"""`fpsim.explain`: what an expression becomes, one rounding at a time. It needs no NumPy.

Open explanation.py first. It parses with expressions.py, rounds with steps.py and compares with true_values.py.
"""
