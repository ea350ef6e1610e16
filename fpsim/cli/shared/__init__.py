"""What several commands use: their flags (start with `flags.py`), input and output files, and the terminal."""
