"""Finds a font that has a text's characters."""

import functools
from collections.abc import Iterator
from pathlib import Path

from PIL import ImageFont

from utils.errors import UserError
from utils.files import ROOT

BUNDLED_FONT = ROOT / "model_data" / "fonts" / "wqy-microhei.ttc"  # Latin, Greek, Cyrillic, Chinese, Japanese, Korean


def _iterate_font_files() -> Iterator[str]:
    """Yield the bundled font, and then the installed ones, regular styles first."""
    yield str(BUNDLED_FONT)
    from matplotlib import font_manager

    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400))
    yield from (font.fname for font in fonts if not font.name.startswith("Last Resort"))


@functools.cache
def find_font_file(text: str) -> str:
    """Return the path of the first font with every character of `text`; the bundled font if there is none."""
    if text.isascii():
        return str(BUNDLED_FONT)
    from matplotlib.ft2font import FT2Font

    for path in _iterate_font_files():
        if Path(path).is_file():
            font = FT2Font(path)
            if all(font.get_char_index(ord(character)) for character in text):
                return path
    return str(BUNDLED_FONT)


@functools.lru_cache(64)
def load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    """Open the font file `path` at `size` pixels."""
    try:
        return ImageFont.truetype(path, size)
    except OSError as error:
        raise UserError(f"{path}: cannot be opened as a font; expected a .ttf, .ttc or .otf file") from error
