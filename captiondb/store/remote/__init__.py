"""Files at URLs: fsspec with retries, ranged reads, and the cache."""
