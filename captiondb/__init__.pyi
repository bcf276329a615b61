# The public names. `__init__.py` reads this file, so one line here is all that a new name needs.

from .audit.verify import verify as verify
from .augment.crops import AspectBuckets as AspectBuckets
from .augment.crops import CenterCrop as CenterCrop
from .augment.crops import RandomCrop as RandomCrop
from .augment.crops import RandomResizedCrop as RandomResizedCrop
from .augment.crops import Resize as Resize
from .augment.crops import ResizeAndPad as ResizeAndPad
from .augment.steps import ColorJitter as ColorJitter
from .augment.steps import GaussianBlur as GaussianBlur
from .augment.steps import RandAugment as RandAugment
from .augment.steps import RandomGrayscale as RandomGrayscale
from .augment.steps import RandomSolarize as RandomSolarize
from .errors import CaptionDBError as CaptionDBError
from .exports.raydata import to_ray as to_ray
from .exports.run import export as export
from .packing.pack import pack as pack
from .packing.report import Report as Report
from .reader import LmdbReader as LmdbReader
from .reader import SimpleCocoCaptionsReader as SimpleCocoCaptionsReader
from .store.base import Record as Record
from .store.write.column_writer import ColumnWriter as ColumnWriter
from .store.write.writer import LmdbWriter as LmdbWriter
from .training.dataset import CaptionDataset as CaptionDataset
from .training.loader import Loader as Loader
from .training.mix import Mix as Mix
from .training.tensorflow import to_tensorflow as to_tensorflow
