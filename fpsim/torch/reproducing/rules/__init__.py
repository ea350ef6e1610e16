"""How each op is computed. Open `handlers.py`, which picks among the other files."""
