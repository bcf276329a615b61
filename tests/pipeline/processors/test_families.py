"""Each family against the real processor, with either of its backends."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from captiondb import CaptionDataset, LmdbReader, Loader, pack
from captiondb.pipeline.processors import ImageProcessor
from tests.pipeline.processors.support import SMOL, TILE, assert_agrees, called

pytestmark = pytest.mark.integration

SETTINGS = {
    "Qwen2-VL": ("Qwen2VL", {}),
    "Qwen3-VL": (
        "Qwen2VL",
        {"patch_size": 16, "min_pixels": 256**2, "max_pixels": 512**2, "image_std": [0.5] * 3},
    ),
    "NaFlex": ("Siglip2", {}),
    "SmolVLM": ("SmolVLM", SMOL | {"return_row_col_info": True}),
    "SmolVLM, unsplit": ("SmolVLM", SMOL | {"do_image_splitting": False}),
    "Idefics3": ("Idefics3", SMOL | {"size": {"longest_edge": 300}}),
    "InternVL": ("GotOcr2", {"size": TILE, "crop_to_patches": True}),
    "InternVL, untiled": ("GotOcr2", {"size": TILE}),
    "LLaVA-NeXT": (
        "LlavaNext",
        {
            "size": {"shortest_edge": 112},
            "crop_size": TILE,
            "image_grid_pinpoints": [[112, 224], [224, 112], [224, 224], [336, 112], [112, 336]],
        },
    ),
    "CLIP": ("CLIP", {}),
    "DINOv2": ("Bit", {"size": {"shortest_edge": 256}}),
    "LLaVA": ("Llava", {}),
    "SigLIP and PaliGemma": ("Siglip", {}),
    "BLIP": ("Blip", {"size": {"height": 100, "width": 150}}),
    "ViT": ("ViT", {}),
    "Gemma 3": ("Gemma3", {}),
}


def build(transformers, title, backend=""):
    name, settings = SETTINGS[title]
    return getattr(transformers, f"{name}ImageProcessor{backend}")(**settings)


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize("title", SETTINGS)
def test_a_batch_is_the_processors_own(transformers, photographs, title, backend, monkeypatch):
    reader, images = photographs
    processor = build(transformers, title, backend)
    dataset = CaptionDataset(reader, image_processor=processor, flip=0.5, include=["flipped"])
    with monkeypatch.context() as patch:
        patch.setattr(type(processor), "__call__", None)  # The compiled path does it all.
        (batch,) = Loader(dataset, len(images), num_workers=2)
    flips = batch["flipped"].tolist()
    assert len(set(flips)) == 2
    shown = [ImageOps.mirror(im) if flip else im for im, flip in zip(images, flips, strict=True)]
    assert_agrees(batch, called(processor, shown), processor)


def test_smolvlm_agrees_at_its_published_size(transformers, photographs):
    reader, images = photographs
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    processor = transformers.SmolVLMImageProcessor(**sizes)
    (batch,) = Loader(CaptionDataset(reader[:2], image_processor=processor), 2)
    assert_agrees(batch, called(processor, images[:2]), processor)


@pytest.mark.parametrize("title", ["Qwen3-VL", "NaFlex", "Idefics3", "InternVL", "LLaVA-NeXT"])
def test_a_size_alone_gives_the_shapes_and_whole_numbers(transformers, photographs, title):
    processor = build(transformers, title)
    wrapped = ImageProcessor(processor)
    for height in (1, 14, 42, 99, 128, 301):
        for width in (3, 70, 128, 129, 199):
            expected = called(processor, [photographs[1][-1].resize((width, height))])
            outline = wrapped.outline(height, width)
            assert outline.pop("pixel_values").shape == expected.pop("pixel_values").shape
            assert outline.keys() == expected.keys()
            assert all(outline[name].tolist() == expected[name].tolist() for name in outline)


@pytest.mark.parametrize("spacing", [12, 120])
def test_sharp_text_agrees_where_one_resize_would_not_stand_for_two(
    transformers, tmp_path, spacing
):
    page = Image.new("1", (155, 250), 1)
    for top in range(0, page.height, spacing):
        ImageDraw.Draw(page).text((2, top), "The quick brown fox jumps over it", fill=0)
    images = [page.convert("RGB"), page.convert("RGB").rotate(90, expand=True)]
    pack(
        [(n, np.asarray(image), ["a"]) for n, image in enumerate(images)],
        tmp_path / "a.lmdb",
        codec="png",
    )
    sizes = {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 128}}
    processor = transformers.SmolVLMImageProcessor(**sizes)
    dataset = CaptionDataset(
        LmdbReader(tmp_path / "a.lmdb", shuffle=False), image_processor=processor
    )
    assert_agrees(next(iter(Loader(dataset, 2))), called(processor, images), processor)
