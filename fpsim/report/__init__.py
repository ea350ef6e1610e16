"""Results as text and as pictures. All text is ASCII, so it shows on any terminal.

Each file here words one kind of result, with the helpers in `formatting.py`. `results/` has `reduce`, `matmul` and
`evaluate`, `torch/` has PyTorch models, and `pictures/` has all that `--plot` draws.
"""
