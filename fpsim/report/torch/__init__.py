"""The text about PyTorch models: an audit, a comparison of two runs, and a simulation. None of it imports PyTorch."""
