"""Is a result that disagrees a bug, or only rounding? Start with verdicts.py, which decides.

- diagnosing.py is the way in. It reads the user's results (observations.py) and wraps the operation as a subject.
- subjects/ answers the verdict's questions about an operation, from the three folders below.
- noise/ says how far rounding moves a result, bugs/ tries usual bugs, and known_orders/ looks for the very same bits.
- mechanisms.py names the sources of error, alternatives.py lists those to try, and fits.py tests a result against one.
  narrow_formats.py says what more a lower precision has to show.
- describing.py and tolerances.py fill in the records of findings.py.
"""
