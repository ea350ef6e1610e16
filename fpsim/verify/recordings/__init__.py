"""The files that `fpsim verify --record` saves.

`json_file.py` describes the recording itself, `evidence_files.py` the raw data beside it, and `recorder.py` keeps both
up to date during a run.
"""
