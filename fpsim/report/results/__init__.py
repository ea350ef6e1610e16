"""The text of `reduce`, `matmul` and `evaluate`, and of a printed Result or Ensemble. Start with `reports.py`."""
