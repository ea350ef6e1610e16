"""Running a loaded kernel: its threads, memory and barriers. Start with `interpreter.py`."""
