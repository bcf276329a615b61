"""Building, editing and sharding.

Records go into an `outputs.Sink`. `outputs.open_output` starts a new dataset, and
`inplace.InPlace` edits a file. A new dataset appears whole or not at all, and never replaces a file
that is not a dataset. An edit's changes take effect together.
"""
