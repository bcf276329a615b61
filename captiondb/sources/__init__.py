"""From whatever a user has to a stream of records to pack.

`detect` looks at a source and returns a `SourceSpec`: its files, their format, the `roles` of their
columns and the marks of their `splits`. Where two readings are likely, it stops and names the flag
that settles it. Each of the `formats` only gives rows, and `records` turns those into records as
the spec says. `partitions` divides that work for Ray.

The records and their order depend on the source's content alone. A row that cannot be used becomes
a `Skip` with its reason, and a failure of the machine or the network is never taken for one.
"""
