"""Each operation beside torchvision's, on real photographs and at fixed parameters."""

import hashlib
import os

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from torchvision.transforms.v2 import functional

from captiondb.images.operations import program
from tests.support import ROOT, pillow_image, run_python


@pytest.fixture(scope="module")
def photographs(data):
    """In widths that are whole vectors and that are not, down to one pixel."""
    sizes = [(224, 224), (224, 224), (336, 336), (97, 131), (31, 40), (3, 2), (1, 9), (64, 1)]
    paths = sorted((data / "coco/val2017").iterdir())
    return [pillow_image(path).resize(size) for path, size in zip(paths, sizes, strict=False)]


def ours(image, *instruction):
    planes = np.asarray(image).transpose(2, 0, 1).copy()
    code, *arguments = instruction
    sizes, ends = np.array([planes.shape[1:]]), np.array([planes.size])
    program.run(program.instructions([[code]], *arguments), planes.ravel(), sizes, ends)
    return planes.transpose(1, 2, 0).astype(int)


def on_tensor(function, image, *arguments):
    return function(functional.pil_to_tensor(image), *arguments).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("factor", [0, 0.1, 0.6, 0.97, 1, 1.4, 1.9])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "sharpness"])
def test_a_blend_is_within_one_level_of_pillows_and_two_of_a_tensors(photographs, name, factor):
    theirs = getattr(functional, f"adjust_{name}")
    for image in photographs:
        made = ours(image, getattr(program, name.upper()), factor)
        assert abs(made - theirs(image, factor)).max() <= 1
        assert abs(made - on_tensor(theirs, image, factor)).max() <= 2


@pytest.mark.parametrize("turn", [-0.5, -0.31, -0.1, -0.002, 0, 0.05, 1 / 3, 0.5])
def test_hue_is_within_one_level_of_a_tensors(photographs, turn):
    """Pillow's own is coarser, as it rounds to 8-bit HSV."""
    noise = np.random.default_rng(0).choice(np.uint8([0, 1, 77, 128, 200, 254, 255]), (64, 64, 3))
    for image in (*photographs, Image.fromarray(noise)):
        expected = on_tensor(functional.adjust_hue, image, turn)
        assert abs(ours(image, program.HUE, turn) - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("autocontrast", []),
        ("equalize", []),
        *(("solarize", [level]) for level in (0, 128, 255)),
        *(("posterize", [bits]) for bits in (4, 7, 8)),
    ],
)
def test_changes_of_level_equal_pillows(photographs, name, arguments):
    dim = [image.point(lambda level: level // 3 + 40) for image in photographs]
    for image in (*photographs, *dim, Image.new("RGB", (40, 40), (1, 2, 3))):
        made = ours(image, getattr(program, name.upper()), *arguments)
        assert np.array_equal(made, getattr(functional, name)(image, *arguments))


@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.5, 1.3, 2, 9])
def test_blur_is_within_one_level_of_a_gaussian_with_reflected_edges(photographs, sigma):
    for image in photographs:
        exact = gaussian_filter(np.asarray(image, float), (sigma, sigma, 0), mode="mirror")
        assert abs(ours(image, program.BLUR, sigma) - exact.round()).max() <= 1
    expected = on_tensor(functional.gaussian_blur, photographs[0], 61, sigma)
    assert abs(ours(photographs[0], program.BLUR, sigma) - expected).max() <= 1


def test_images_outside_the_pixels_are_refused():
    nothing, pixels = program.joined([], 1), np.zeros(3 * 4 * 4, np.uint8)
    for sizes, ends in (([[4, 4]], [49]), ([[4, 5]], [48]), ([[4, 4], [4, 4]], [48, 48])):
        with pytest.raises(ValueError):
            program.run(nothing, pixels, np.array(sizes), np.array(ends))


def digest():
    made = hashlib.sha256()
    for height, width in ((64, 64), (37, 45), (2, 1), (1, 33)):
        noise = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
        for code in range(program.FILL_COLUMNS + 1):
            first = {program.SOLARIZE: 99, program.POSTERIZE: 5, program.BLUR: 1.7}.get(code, 0.37)
            made.update(ours(noise, code, first, 0.9, 0x123456).astype(np.uint8).tobytes())
    return made.hexdigest()


@pytest.mark.integration
def test_a_cpu_without_avx2_gives_the_same_pixels_and_stays_in_bounds(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1"}
    environment = os.environ | settings | {"NUMBA_CACHE_DIR": str(tmp_path)}
    code = "from tests.images.test_operations import digest; print(digest())"
    result = run_python("-c", code, env=environment, cwd=ROOT)
    assert result.stdout.strip() == digest(), result.stderr
