"""The operation under diagnosis: one sum for each output (sums.py), or a program of several steps (programs.py).

base.py has the questions that both answer, and one_sum.py tells which of the two an operation is.
"""
