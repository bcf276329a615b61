"""Reading a file, shards or a VirTex file, on a disk or at a URL.

`opening.open_store` picks the store. `packed` reads every dataset of captiondb's: first by the
kernels of `batches`, and then by a `lookup` through one of the `backends`. Offsets, tree pages and
the cache are only hints: no value is returned until its checksum holds. No file is mapped, and no
code in a file is ever run.
"""
