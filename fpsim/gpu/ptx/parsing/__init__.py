"""From PTX text to a syntax tree. Start with `parser.py`."""
