"""Recording a PyTorch run into a capture file, and reading one back, which needs no PyTorch.

To follow the writing, start with `capturing.py` and `recorder.py`. For the file, see `layout.py` and `reading.py`.
"""
