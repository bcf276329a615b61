"""What every layer needs and none owns: argument checks, threads, Numba and optional imports."""
