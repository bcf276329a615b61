"""Datasets in other programs' formats. An export appears whole, and never replaces anything.

A format is a module of its name, and that name in `FORMATS`. Its `write(records, destination)`
takes rows from `records.Records`, writes inside one of `destination.Destination`'s blocks, and
returns the output's name. `raydata` and `huggingface` give records to those libraries, and write
no file.
"""

FORMATS = ("coco", "folder", "webdataset", "parquet", "messages", "virtex")
