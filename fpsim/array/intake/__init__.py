"""From a user's lists, arrays and tensors to NumPy arrays, with no bit lost."""
