"""Pillow's file readers, with settings of captiondb's own.

Pillow keeps its settings in module globals. Training scripts often set `LOAD_TRUNCATED_IMAGES`,
which would let damaged files through, and `MAX_IMAGE_PIXELS` would overrule `max_pixels`. Changing
them, however briefly, would change them for the user's other threads, and Pillow has no
setting for one call. So its Python modules are imported a second time under a private name, over
the same compiled core.
"""

import io
import re
import sys
from contextvars import ContextVar
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import SimpleNamespace
from typing import Any

import PIL.Image

from captiondb.errors import BadImage
from captiondb.images.encoded import Bytes

# Pillow knows many more, some of which start other programs.
_PLUGINS = ("Jpeg", "Png", "WebP", "Tiff", "Bmp", "Gif", "Avif", "Ppm")
_FORMATS = [plugin.upper() for plugin in _PLUGINS]
_HEIF_BRAND = re.compile(b"hei[cxms]|hev[cxms]|m[is]f[12]")
_PACKAGE = "_captiondb_pillow"

_max_pixels: ContextVar[int | None] = ContextVar("max_pixels", default=None)


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width == 0:
        raise BadImage(f"empty image: {width} x {height} pixels")
    if height * width > max_pixels:
        raise BadImage(
            f"too large: {width} x {height} is over {max_pixels:,} pixels; raise --max-pixels"
        )


def _check_allocation(size: tuple[int, int], **options: Any) -> None:
    limit = _max_pixels.get()
    if limit is not None and all(size):
        check_size(size[1], size[0], limit)


def _import_again() -> Any:
    spec = spec_from_file_location(_PACKAGE, PIL.__file__, submodule_search_locations=PIL.__path__)
    assert spec and spec.loader
    sys.modules[_PACKAGE] = package = module_from_spec(spec)
    sys.modules[f"{_PACKAGE}._imaging"] = import_module("PIL._imaging")
    spec.loader.exec_module(package)

    image: Any = import_module(f"{_PACKAGE}.Image")
    plugins: dict[str, Any] = {n: import_module(f"{_PACKAGE}.{n}ImagePlugin") for n in _PLUGINS}
    image.MAX_IMAGE_PIXELS = None
    # The GIF and WebP readers allocate while they read the header, and ask this first.
    image._decompression_bomb_check = _check_allocation
    # Editors write colour profiles and histories of more than Pillow's megabyte.
    plugins["Png"].MAX_TEXT_CHUNK = plugins["Png"].MAX_TEXT_MEMORY
    # The loader's threads already take every core, and by default so would each decode.
    plugins["Avif"].DEFAULT_MAX_THREADS = 1
    # The warnings are about metadata and name no file. Under `-W error` they would lose pictures.
    for module in (image, *plugins.values()):
        module.warnings = SimpleNamespace(warn=lambda *arguments, **options: None)
    return image


_Image = _import_again()


def open_image(data: Bytes, max_pixels: int) -> PIL.Image.Image:
    """Read the header only. Raises `BadImage` for a file that is no image, or too large a one."""
    token = _max_pixels.set(max_pixels)
    try:
        picture: PIL.Image.Image = _Image.open(io.BytesIO(data), formats=_FORMATS)
    except BadImage:
        raise
    except Exception:  # Pillow's parsers raise many kinds.
        raise BadImage(_why_unreadable(bytes(data[:512]))) from None
    finally:
        _max_pixels.reset(token)
    check_size(picture.height, picture.width, max_pixels)
    return picture


def _why_unreadable(start: bytes) -> str:
    if start[4:8] == b"ftyp":
        # An AVIF is a HEIF too, and may give its own brand only among the compatible ones.
        brands = start[8 : int.from_bytes(start[:4], "big")]
        if _HEIF_BRAND.match(brands) and not re.search(b"avi[fs]", brands):
            return "a HEIC or other HEIF image, which is not read; convert it to JPEG"
    for name in _FORMATS:
        verdict = _Image.OPEN[name][1](start[:16])
        if isinstance(verdict, str):
            return f"this build of Pillow cannot read {name}; install Pillow's own wheel"
        if verdict:
            return f"truncated or damaged {name}: its header cannot be read"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "not an image: an HTML or XML page"
    return f"not an image of a known format: it starts with {start[:16]!r}"


def read_exif(block: bytes) -> PIL.Image.Exif:
    exif: PIL.Image.Exif = _Image.Exif()
    exif.load(block)
    return exif
