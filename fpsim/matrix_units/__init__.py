"""The hardware that multiplies matrices: NVIDIA's tensor cores, AMD's matrix cores and block-scaled units."""
