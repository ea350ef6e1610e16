"""CSV and other delimited text, as people and spreadsheets save it.

A text is read in three steps: `delimiters.py` cuts it into cells, `headers.py` finds where the data start, and
`columns.py` picks the columns and parses their numbers. `row_labels.py` recognises the index that pandas and R write,
and `ambiguities.py` refuses what could be read in two ways. `fast_path.py` reads a long, plain table sooner.
"""
