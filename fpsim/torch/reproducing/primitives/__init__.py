"""The operations that every rule is made of, on float32 and float64 tensors of any device.

They ask a device only for what has one right answer: single IEEE additions and multiplications, comparisons, integer
arithmetic, and sums and matrix products of integers whose every partial sum is exact. `self_test.py` checks those.
"""
