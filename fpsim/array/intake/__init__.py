"""From a user's lists, arrays and tensors to NumPy arrays, with no bit lost.

Open sources.py first: a `Source` is the result. `as_source` in foreign_arrays.py makes one from anything.
"""
