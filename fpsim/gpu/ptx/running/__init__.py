"""Running a loaded kernel. Start with `interpreter.py`.

Before it starts, `decoding.py` turns instructions into steps, and `launch_setup.py` lays out memory and arguments. A
step sees registers through `threads.py`, and memory through `state_spaces.py`.
"""
