"""Sums, dot products, matrix products and scatters, and the Result that each returns."""
