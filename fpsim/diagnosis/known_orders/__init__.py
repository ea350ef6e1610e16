"""Known orders, libraries and devices, run on the user's inputs to see which give their result bit for bit.

sums.py lists those tried on a sum or a product, and programs.py those tried on a program.
"""
