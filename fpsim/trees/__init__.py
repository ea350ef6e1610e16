"""Trees of additions: the stored form, its drawing and replay, and getting one by tracing or by probing."""
