"""Judging each op of a capture. Start with `whole_capture.py`, which hands each record to `one_call.py`.

An op that rounds is diagnosed, in `chunks.py`'s chunks if it is large. An exact one is run again, in `exact_calls.py`.
"""
