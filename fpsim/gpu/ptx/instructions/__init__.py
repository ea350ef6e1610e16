"""PTX's instructions, one file for each family. `table.py` lists the files.

To add one that only computes, such as `popc`, see `forms.py`. For one that touches memory or other lanes, see
`base.py`.
"""
