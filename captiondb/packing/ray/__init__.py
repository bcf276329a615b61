"""Packing on Ray: the `driver` hands partitions to `workers`, and each `task` writes shards.

The records, their order and the fingerprint are those of a pack on one machine.
"""
