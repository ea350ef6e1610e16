"""The instructions, by family. `base.py` says how a family is written."""
