"""The command line. `main.py` finds a command, `NAME_command.py` is that command, and `shared/` is what several use.

Commands read flags, call the library and print a report. They do no arithmetic of their own.
"""
