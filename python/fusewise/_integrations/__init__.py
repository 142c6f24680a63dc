"""The rules that every op gets from Python: vmap, DTensor, and devices without kernels."""
