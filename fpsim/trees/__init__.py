"""Trees of additions: the stored form, its drawing, and tracing an order to get one."""
