"""Operations such as sums, products and softmax, and the `Result` that each returns.

Open reductions.py first, then operations/base.py and result.py. programs/ has the arrays that NumPy-style code runs on.
"""
