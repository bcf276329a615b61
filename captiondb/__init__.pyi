# The public names. `__init__.py` reads this file, so one line here is all that a new name needs.

from .audit.verify import verify as verify
from .columns.writer import ColumnWriter as ColumnWriter
from .errors import CaptionDBError as CaptionDBError
from .exports.raydata import to_ray as to_ray
from .exports.run import export as export
from .packing.pack import pack as pack
from .packing.report import Report as Report
from .pipeline.crops import AspectBuckets as AspectBuckets
from .pipeline.crops import CenterCrop as CenterCrop
from .pipeline.crops import RandomCrop as RandomCrop
from .pipeline.crops import RandomResizedCrop as RandomResizedCrop
from .pipeline.crops import Resize as Resize
from .pipeline.crops import ResizeAndPad as ResizeAndPad
from .pipeline.steps import ColorJitter as ColorJitter
from .pipeline.steps import GaussianBlur as GaussianBlur
from .pipeline.steps import RandAugment as RandAugment
from .pipeline.steps import RandomGrayscale as RandomGrayscale
from .pipeline.steps import RandomSolarize as RandomSolarize
from .reader import LmdbReader as LmdbReader
from .reader import SimpleCocoCaptionsReader as SimpleCocoCaptionsReader
from .store.base import Record as Record
from .store.write.writer import LmdbWriter as LmdbWriter
from .training.dataset import CaptionDataset as CaptionDataset
from .training.loader import Loader as Loader
from .training.mix import Mix as Mix
from .training.tensorflow import to_tensorflow as to_tensorflow
