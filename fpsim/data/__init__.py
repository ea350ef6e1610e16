"""Where input comes from: the user's files, and seeded generators.

Start with `read_file.py`, which tells a file's kind and hands it to `binary_files.py`, `json_files.py`, `pastes/` (an
array copied from a console) or `tables/` (CSV and other delimited text). `generators.py` makes the data of `--data`.
"""
