"""Analyses and rewrites of a parsed function, made once before it runs. Only `contraction.py` affects rounding."""
