"""Two captures side by side: where they part, and why."""
