"""What every layer needs and none owns: argument checks, threads, Numba and optional imports.

Nothing here knows of datasets, or changes a user's seeds, log handlers or thread settings.
"""
