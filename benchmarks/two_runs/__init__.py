"""Pairs of training runs with known answers, for `fpsim.torch.audit(a, against=b)`. Start with `__main__.py`."""
