"""A source in partitions, which other machines read by themselves.

The partitions' items, end to end, are those of the whole source, with the same ids.
"""
