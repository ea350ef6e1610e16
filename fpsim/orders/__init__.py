"""Every summation order, each written once against an adder."""
