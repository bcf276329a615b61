"""Reading a file, shards or a VirTex file, on a disk or at a URL.

`opening.open_store` picks the store. Offsets, tree pages and the cache are only hints: no value
of captiondb's is returned until its checksum holds. No code in a file is ever run.
"""
