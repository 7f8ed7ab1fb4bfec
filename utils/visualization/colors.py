"""The color of each class."""

from PIL import ImageColor

Color = tuple[int, int, int]

# Selected by CIEDE2000 distance. The smallest is 53 among the first 3 colors, 39 among the first 5, 18 among the
# first 20 and 10 among all 60. It is 34 between consecutive ids, and 37 among the ids of the VOC classes that share
# images: person, bicycle, motorbike, horse, car, chair and diningtable. Person is 28 from every other VOC class.
_HEX_COLORS = (
    "#ff0000 #0096ff #00ff50 #787800 #ff28ff #ff9600 #00ffff #5000d2 #ffd2ff #007878 "
    "#965000 #b4d2ff #960078 #007828 #ffeb00 #960028 #00b478 #0050b4 #ff9696 #00b4d2 "
    "#b47800 #b496ff #d2eb96 #eb0050 #509600 #ebb496 #7850ff #b4ebd2 #ff5096 #b4b400 "
    "#b42800 #7878b4 #00ebb4 #ff96d2 #ebd296 #d20078 #287896 #d27850 #96ebff #ebb400 "
    "#b478b4 #96b478 #965050 #5078ff #d2ff00 #b400d2 #b49650 #289696 #b47878 #78d200 "
    "#965096 #787850 #eb96ff #009678 #ff5050 #78d278 #967850 #eb00b4 #00b4ff #7850b4 "
)
PALETTE: tuple[Color, ...] = tuple(ImageColor.getrgb(code)[:3] for code in _HEX_COLORS.split())
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_DARK_LUMA = 125


def get_class_color(class_id: int) -> Color:
    """Return the 0..255 RGB color of a class. The colors repeat after `len(PALETTE)` classes."""
    return PALETTE[class_id % len(PALETTE)]


def get_plot_color(class_id: int) -> tuple[float, ...]:
    """Return the 0..1 RGB color of a class, darkened for a white background."""
    return tuple(0.8 * channel / 255 for channel in get_class_color(class_id))


def get_text_color(background: Color) -> Color:
    """Return black or white, whichever is more legible on `background`."""
    luma = sum(weight * channel for weight, channel in zip(_LUMA_WEIGHTS, background, strict=True))
    return (0, 0, 0) if luma > _MAX_DARK_LUMA else (255, 255, 255)
