"""Datasets as they are stored: the format, and reading and writing it.

`base` has `Store`, which is all that the layers above need for reading. `format`, `pickles`,
`ids`, `manifest` and `tree` describe the bytes, for both `read` and `write`. Every value that
captiondb stores has a checksum, so a read gives the right record or raises `CaptionDBError`.
"""
