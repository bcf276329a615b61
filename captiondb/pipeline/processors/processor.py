"""A user's image processor: whether we can do its work, and how its samples make a batch."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from captiondb.errors import UsageError
from captiondb.images.encoded import Pixels
from captiondb.images.operations.cells import compile_cut
from captiondb.pipeline.processors import probe
from captiondb.pipeline.processors.fixed import FixedSize
from captiondb.pipeline.processors.internvl import InternVL
from captiondb.pipeline.processors.layout import (
    PIXELS,
    Family,
    Layout,
    Outputs,
    Unsupported,
    concatenated,
    constant,
)
from captiondb.pipeline.processors.llava_next import LlavaNext
from captiondb.pipeline.processors.naflex import NaFlex
from captiondb.pipeline.processors.qwen import Qwen
from captiondb.pipeline.processors.smolvlm import SmolVLM
from captiondb.runtime.messages import logger

# By the start of a class's name. PaliGemma has SigLIP's, and later Qwens have Qwen2-VL's.
_FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(["Bit", "Blip", "CLIP", "Gemma3", "Llava", "Siglip", "ViT"], FixedSize),
    "GotOcr2": InternVL,
    "Idefics3": SmolVLM,
    "LlavaNext": LlavaNext,
    "Qwen2VL": Qwen,
    "Siglip2": NaFlex,
    "SmolVLM": SmolVLM,
}
# What a checkpoint compares. All settings would not do, as releases of transformers add some.
_DESCRIBED = (
    *("size", "crop_size", "min_pixels", "max_pixels", "patch_size", "max_num_patches"),
    *("max_image_size", "do_image_splitting", "crop_to_patches", "max_patches"),
    "image_grid_pinpoints",
)
_MOST_CACHED = 4096  # sizes
PICTURE = "image"  # in the samples of a processor that has to make each batch itself


class ImageProcessor:
    """Wraps an image processor, which it tries on probe pictures.

    Args:
        processor: An image processor, or a model's whole processor. That calls its image processor
            with some options, which then apply here too.
        options: More keywords for each call.
    """

    def __init__(self, processor: Any, options: Mapping[str, Any] | None = None) -> None:
        self.wrapped = getattr(processor, "image_processor", processor)
        if isinstance(self.wrapped, type) or not hasattr(self.wrapped, "preprocess"):
            raise TypeError(
                f"image_processor must be one of transformers', not {processor!r:.80}. Load it "
                "with AutoImageProcessor.from_pretrained. Other functions go in transform=."
            )
        own = {} if self.wrapped is processor else _options_of(processor)
        self._options = {**own, **(options or {}), "return_tensors": "pt"}
        self._name = re.sub(r"ImageProcessor(Fast|Pil)?$", "", type(self.wrapped).__name__)
        self._settings = settings_of(self.wrapped)
        self._layouts: dict[tuple[int, int], Layout] = {}
        self.family = self._proven_family()
        singles: list[Outputs] = []
        if self.family is None:
            with suppress(Exception):  # It may take only some sizes, such as those of the data.
                singles = [self([picture]) for picture in probe.pictures()]
        else:
            singles = [self.outline(*size) for size in probe.SIZES]
        self.names = tuple(singles[0] if singles else ())
        # The axes of the arrays that have one row for each image. A sample leaves out the first.
        self._stacked = {
            name: singles[0][name].ndim
            for name in self.names
            if all(getattr(one.get(name), "shape", ())[:1] == (1,) for one in singles)
        }
        # If not, the processor has to make each batch itself.
        self.joins = self.is_compiled or self._batch_is_joined(singles)

    @property
    def is_compiled(self) -> bool:
        """If not, the processor itself is called, which takes worker processes."""
        return self.family is not None

    def __repr__(self) -> str:
        return f"{type(self.wrapped).__name__}(...)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}}

    def __call__(self, pictures: Sequence[Pixels]) -> Outputs:
        """The processor's own outputs for these pictures (height x width x 3)."""
        images = list(map(Image.fromarray, pictures))
        if len(images) > 1:
            # Some take a flat list for the pictures of one sample, and some take no other list.
            with suppress(ValueError, TypeError):
                return self._called([[image] for image in images])
        return self._called(images)

    def _called(self, images: list[Any]) -> Outputs:
        outputs = self.wrapped(images, **self._options)
        return dict(outputs) if isinstance(outputs, Mapping) else {PIXELS: outputs}

    def layout(self, height: int, width: int) -> Layout:
        """For an image of this size. Any thread may call it."""
        found = self._layouts.get((height, width))
        if found is None:
            if self.family is None:
                outputs = self([np.zeros((height, width, 3), np.uint8)])
                found = Layout((), {name: _outline(value) for name, value in outputs.items()})
            else:
                found = self.family.layout((height, width))
            if len(self._layouts) >= _MOST_CACHED:
                self._layouts.clear()
            self._layouts[height, width] = found
        return found

    def outline(self, height: int, width: int) -> Outputs:
        """The outputs for one image of this size, as NumPy's arrays, with zeros for its pixels."""
        return dict(self.layout(int(height), int(width)).outputs)

    def sample(self, outputs: Outputs) -> Outputs:
        """A sample's fields, from the outputs for a batch of it alone."""
        return {
            name: value[0] if name in self._stacked and len(value) == 1 else value
            for name, value in outputs.items()
        }

    def processed(self, planes: Any) -> Outputs:
        """A sample's fields, by a call of the processor on a tensor of 3 x height x width."""
        outputs = self.sample(self([_interleaved(planes)])) if self.names else {}
        return outputs if self.joins else outputs | {PICTURE: planes}

    def collate(self, samples: Sequence[Mapping[str, Any]], rejoin: Any = None) -> Outputs:
        """The processor's outputs for a batch, from those of these fields that the samples have."""
        if not self.joins:
            if PICTURE not in samples[0]:
                raise UsageError(
                    f"{self!r} has to make each batch itself, from the samples' {PICTURE!r}. Keep "
                    "that field, which in the Trainer takes remove_unused_columns=False."
                )
            return self([_interleaved(sample[PICTURE]) for sample in samples])
        batch = {}
        for name in filter(samples[0].__contains__, self.names):
            each = [sample[name] for sample in samples]
            if name in self._stacked:
                each = [one[None] if one.ndim < self._stacked[name] else one for one in each]
            batch[name] = _joined(each, rejoin)
        return batch

    @property
    def fields(self) -> tuple[str, ...]:
        """The names that it takes in a sample."""
        return self.names if self.joins else (*self.names, PICTURE)

    def describe(self) -> str:
        """For a checkpoint. It is the same for both backends."""
        settings, shown = self._with_options(), []
        for name in _DESCRIBED:
            value: Any = getattr(settings, name, None)
            if hasattr(value, "get"):
                value = {key: side for key, side in sorted(dict(value).items()) if side}
            if value:
                shown.append(f"{name}={value}")
        return f"{self._name}({', '.join(shown)})"

    def check_unchanged(self) -> None:
        """The compiled path has read the settings once."""
        if self.is_compiled and settings_of(self.wrapped) != self._settings:
            raise changed(self.wrapped)

    def _with_options(self) -> Any:
        settings = copy.copy(self.wrapped)
        vars(settings).update(self._options)
        return settings

    def _proven_family(self) -> Family | None:
        kind, reason = type(self.wrapped), "has no compiled form"
        # A user's subclass may do anything, on pictures that are unlike the probes.
        if self._name in _FAMILIES and kind.__module__.startswith("transformers."):
            compile_cut()
            try:
                family = _FAMILIES[self._name](self._with_options())
                if probe.agrees(family, self(probe.pictures())):
                    return family
                reason = "differs from its compiled form on the probe pictures"
            except Unsupported as setting:
                reason = f"has no compiled form with this {setting}"
            except Exception as error:
                reason = f"does not fit its compiled form ({error!r})"
        logger.info("{} {}, so it is called itself, which is slower.", kind.__name__, reason)
        return None

    def _batch_is_joined(self, singles: list[Outputs]) -> bool:
        """Whether joining its outputs for single pictures gives its outputs for a batch."""
        with suppress(Exception):
            joined = {name: _joined([one[name] for one in singles]) for name in self.names}
            return probe.are_alike(joined, self(probe.pictures()))
        return False


def settings_of(image_processor: Any) -> str:
    """Its public attributes, which show whether it has been changed."""
    return repr(sorted(item for item in vars(image_processor).items() if item[0][0] != "_"))


def changed(processor: Any) -> UsageError:
    return UsageError(
        f"The {type(processor).__name__} was changed after this dataset was made. Make the dataset "
        "afterwards, or give it a copy.deepcopy of the processor."
    )


def _options_of(whole: Any) -> dict[str, Any]:
    """InternVL's processor, for one, asks for tiles, which its image processor alone does not."""
    try:
        options = dict(whole._merge_kwargs()["images_kwargs"])
    except Exception as error:
        raise UsageError(
            f"This {type(whole).__name__} does not tell how it calls its image processor. Give "
            "processor.image_processor in its place, or upgrade transformers."
        ) from error
    options.pop("return_row_col_info", None)  # Those serve the text, and no model takes them.
    return options


def _interleaved(planes: Any) -> Pixels:
    return np.stack(list(np.asarray(planes)), axis=-1)


def _outline(value: Any) -> Any:
    """Large arrays of floats, and arrays of one value, need not take memory."""
    if not hasattr(value, "numpy"):
        return value
    if value.is_floating_point() and value.numel() > 1024:
        return constant(np.float32(0), *value.shape)
    array = value.numpy()
    return constant(array.max(), *array.shape) if len(np.unique(array)) == 1 else array


def _joined(parts: Sequence[Any], rejoin: Any = None) -> Any:
    """Tensors or lists, each for a batch of one image."""
    return list(chain(*parts)) if isinstance(parts[0], list) else concatenated(parts, rejoin=rejoin)
