"""From whatever a user has to a stream of records to pack.

`detect.open_source` is the way in. It finds the dataset in a folder (`discovery`), and asks each
of the `formats` whether the files are its own. Most formats give rows, which `tables` turns into
records, and `finding` looks for the images that those name. `partitions` divides a source for Ray.

The records and their order depend on the source's content alone. A row that cannot be used becomes
a `Skip` with its reason, and a failure of the machine or the network is never taken for one.
"""
