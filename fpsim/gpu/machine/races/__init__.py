"""Finding data races. Start with `detector.py`, which reports them on the stepped engine.

It asks `happens_before.py` whether two accesses are ordered. `shadow_memory.py` is lockstep's quick screen for a
possible race.
"""
