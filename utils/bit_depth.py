"""Maps 16-bit, 32-bit and floating-point pixels to 8 bits."""

import functools

import numpy as np

WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
MIN_RANGE_FRACTION = 1 / 3  # of the white level; a narrower range is stretched
BLOCK_SIDE = 3  # a bright or dark region counts toward the range only if it fills a block of this side
OUTLIER_BLOCK_FRACTION = 2e-4  # this fraction of the blocks, at each end, is taken for clusters of defective pixels
MAX_OUTLIER_BLOCKS = 8
MAX_VALID_MAGNITUDE = 1e30  # float rasters mark missing data with values near the limit of float32
MAX_SAMPLE_COUNT = 100_000


def convert_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Convert (H, W) or (H, W, C) values of any numeric type to uint8. Missing values, such as NaN, become black.

    Cameras store 10, 12 or 14 bits in 16, so white is the lowest of `WHITE_LEVELS` that holds the data. A range that
    is narrow, as in a thermal image, or that fits no white level, is stretched to 0..255 instead.
    """
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < MAX_VALID_MAGNITUDE, values, np.nan)
    low, high = _estimate_range(values)
    white = next((level for level in WHITE_LEVELS if high <= level), None)
    if white is not None and (low == high or (low >= 0 and high - low >= MIN_RANGE_FRACTION * white)):
        low, high = 0, white
    elif low == high:
        low = 0

    def scale(array: np.ndarray) -> np.ndarray:
        scaled = (array - np.float32(low)) * np.float32(255 / (high - low))
        return np.rint(np.fmin(np.fmax(scaled, 0), 255)).astype(np.uint8)

    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return scale(np.arange(2**16, dtype=np.float32))[values]
    return scale(values)


def _estimate_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and highest value, without hot and dead pixels, rows and columns.

    Percentiles alone would also discard a small bright object on a uniform background, so the extremes of the
    eroded and dilated image extend them.
    """
    step = max(round((values.shape[0] * values.shape[1] / MAX_SAMPLE_COUNT) ** 0.5), 1)
    sample = _drop_missing(values[::step, ::step])
    if not sample.size:
        return 0, 0
    low, high = np.percentile(sample, (1, 99), method="nearest").tolist()

    height, width = (side - side % BLOCK_SIDE for side in values.shape[:2])
    block_pixels = [values[y:height:BLOCK_SIDE, x:width:BLOCK_SIDE] for y, x in np.ndindex(BLOCK_SIDE, BLOCK_SIDE)]
    minima = _drop_missing(functools.reduce(np.minimum, block_pixels))
    maxima = _drop_missing(functools.reduce(np.maximum, block_pixels))
    if minima.size:
        rank = min(int(minima.size * OUTLIER_BLOCK_FRACTION), MAX_OUTLIER_BLOCKS)
        low = min(low, np.partition(maxima, rank)[rank].item())
        high = max(high, np.partition(minima, -1 - rank)[-1 - rank].item())
    if low == high:  # only thin or tiny features on a constant background
        return np.nanmin(values).item(), np.nanmax(values).item()
    return low, high


def _drop_missing(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)] if values.dtype.kind == "f" else values.ravel()
