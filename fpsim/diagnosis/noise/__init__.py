"""How far rounding moves a result: first a quick estimate, then runs that measure it.

Sums and products have sum_estimate.py and sum_runs.py. Programs have program_estimate.py and program_runs.py, which
both take the error of a sum inside the program from addition_errors.py. step_errors.py has that of any other step,
and programs.py runs a program either way.
"""
