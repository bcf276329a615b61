"""Pack image-caption datasets into LMDB files, and feed them to PyTorch.

Only the names here are public. Each is imported on first use, so that the command line starts
without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from captiondb import compat

if TYPE_CHECKING:
    from captiondb.audit.verify import verify
    from captiondb.augment.crops import (
        AspectBuckets,
        CenterCrop,
        RandomCrop,
        RandomResizedCrop,
        Resize,
    )
    from captiondb.errors import CaptionDBError
    from captiondb.exports.raydata import to_ray
    from captiondb.exports.run import export
    from captiondb.packing.pack import pack
    from captiondb.packing.report import Report
    from captiondb.reader import LmdbReader, SimpleCocoCaptionsReader
    from captiondb.store.base import Record
    from captiondb.store.write.writer import LmdbWriter
    from captiondb.training.dataset import CaptionDataset
    from captiondb.training.loader import Loader
    from captiondb.training.mix import Mix
    from captiondb.training.tensorflow import to_tensorflow

__all__ = [
    "AspectBuckets",
    "CaptionDBError",
    "CaptionDataset",
    "CenterCrop",
    "LmdbReader",
    "LmdbWriter",
    "Loader",
    "Mix",
    "RandomCrop",
    "RandomResizedCrop",
    "Record",
    "Report",
    "Resize",
    "SimpleCocoCaptionsReader",
    "export",
    "pack",
    "to_ray",
    "to_tensorflow",
    "verify",
]

_HOMES = {
    "AspectBuckets": "augment.crops",
    "CaptionDBError": "errors",
    "CaptionDataset": "training.dataset",
    "CenterCrop": "augment.crops",
    "LmdbReader": "reader",
    "LmdbWriter": "store.write.writer",
    "Loader": "training.loader",
    "Mix": "training.mix",
    "RandomCrop": "augment.crops",
    "RandomResizedCrop": "augment.crops",
    "Record": "store.base",
    "Report": "packing.report",
    "Resize": "augment.crops",
    "SimpleCocoCaptionsReader": "reader",
    "export": "exports.run",
    "pack": "packing.pack",
    "to_ray": "exports.raydata",
    "to_tensorflow": "training.tensorflow",
    "verify": "audit.verify",
}

compat.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'captiondb' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"captiondb.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
