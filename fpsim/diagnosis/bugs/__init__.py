"""Usual bugs, tried on a result that rounding does not explain. suspects.py collects those that fit.

A bug in a sum's terms goes in wrong_terms.py, one in a program's steps or options in wrong_steps.py, and one that shows
in any result, such as a reversed sign, in suspects.py itself. error_patterns.py keeps a bug from hiding in wide noise.
"""
