"""The capture file, and the recording of a running model into one. Reading needs no PyTorch."""
