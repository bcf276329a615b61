"""Column files: their format, their writer, joining them to a dataset, and reading their values.

A value that is served belongs to its sample. Where that cannot be shown, reading it is an error.
"""
