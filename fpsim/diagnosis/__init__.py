"""Whether a result is rounding, lower precision or a bug."""
