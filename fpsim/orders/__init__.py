"""Every summation order, each written once against an adder; and trees, which record and replay one."""
