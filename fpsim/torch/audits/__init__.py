"""Judging each operation of a capture. Start with `whole_capture.py`."""
