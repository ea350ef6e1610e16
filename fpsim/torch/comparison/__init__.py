"""Two captures side by side: where they diverge, and why. Start with `comparing.py`.

`alignment.py` matches the two runs' calls, `gaps.py` measures how far apart they are, and `causes.py` says why.
"""
