"""A sum's order as data: a tree of additions. Open tree.py first.

tracing.py records the tree of one of fpsim's orders, and revealing.py finds that of any function by probing it.
replay.py adds numbers as a tree says, and drawing.py shows one. Those two go a chain at a time (chains.py).
"""
