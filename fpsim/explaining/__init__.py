"""`explain`: an expression parsed, evaluated one rounding at a time, and recorded. No NumPy."""
