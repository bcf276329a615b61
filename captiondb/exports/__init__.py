"""Output formats, one file each."""

FORMATS = ("coco", "folder", "webdataset", "parquet", "virtex")
