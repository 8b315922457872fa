"""Turning stored slices into HU, and refusing values that are plainly something else."""

import math
from collections.abc import Iterator

import numpy as np

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.stream import SliceStream, rescale
from ctvlp.volumes.spatial.geometry import voxel_spacing

AIR = -1000
SAMPLE_SIZE = 100_000
BODY_WIDTH_MM = 150  # any CT this wide in two directions holds some air or fat

TRUST = 'If they are HU after all, declare intensity "hu".'
DECLARE_WINDOW = f'Give the original scan, or declare the window that was used, as in intensity "-1000:400". {TRUST}'


def hu_slices(stream: SliceStream) -> Iterator[np.ndarray]:
    """Yield each slice in HU, as int16 or float32, not to be written to or kept. Voxels that are not finite are air.

    The values are judged after the last slice, so a caller must read to the end.
    """
    count, rows, columns = (stream.shape[axis] for axis in stream.axes)
    stride = max(1, count * rows * columns // SAMPLE_SIZE)
    while math.gcd(stride, rows * columns) > 1:  # or the sample would keep to a few columns
        stride += 1
    samples, missing, missing_inside = [], 0, 0
    middle = slice(rows // 4, rows - rows // 4), slice(columns // 4, columns - columns // 4)
    for index, (stored, slope, intercept) in enumerate(stream.stored_slices()):
        values = _in_hu(stored, slope, intercept)
        samples.append(values.ravel()[-index * rows * columns % stride :: stride].astype(np.float32))
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            missing += int(np.count_nonzero(~finite))
            missing_inside += int(np.count_nonzero(~finite[middle]))
            values = np.where(finite, values, np.float32(AIR))
        yield values
    source, sample = stream.file.path, np.concatenate(samples, dtype=np.float64)
    if not (sample := sample[np.isfinite(sample)]).size:
        raise VolumeError("holds nothing but NaN or infinite values", "Export the scan again.", source=source)
    if missing:  # around the body they are only padding
        share, is_error = missing / math.prod(stream.shape), missing_inside > 0.1 * math.prod(stream.shape) / 4
        stream.doubt(f"{missing} voxels are NaN or infinite ({share:.0%}), and read as air.", is_error=is_error)
    if scale := stream.file.scale:
        _check_declared(stream, scale.hu, Values(sample))
    elif not stream.file.intensity:
        _check_hu(stream, Values(sample))


def _in_hu(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """As int16 where that is exact, as for most DICOM: it halves the bytes of every later pass."""
    if slope == 1 and intercept == 0 and stored.dtype in (np.int16, np.float32):
        return stored
    if slope == 1 and stored.dtype.kind in "iu" and not intercept % 1:
        limits = np.iinfo(np.int16)
        ends = (intercept, int(stored.min()) + intercept, int(stored.max()) + intercept)
        if all(limits.min <= end <= limits.max for end in ends):
            return np.add(stored, np.int16(intercept), dtype=np.int16, casting="unsafe", order="C")
    return rescale(stored, slope, intercept)


def holds_whole_hu(stream: SliceStream) -> bool:
    """Whether the header alone shows that every value is a whole number of HU."""
    return stream.dtype.kind != "f" and not np.any(np.mod(stream.slope, 1)) and not np.any(np.mod(stream.intercept, 1))


class Values:
    """An even sample of a scan's voxels, and its extremes."""

    def __init__(self, sample: np.ndarray) -> None:
        self.sample, self.low, self.high = sample, float(sample.min()), float(sample.max())

    def count(self, low: float, high: float) -> int:
        return int(np.count_nonzero((self.sample >= low) & (self.sample < high)))

    def share(self, low: float, high: float) -> float:
        return self.count(low, high) / self.sample.size

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def __str__(self) -> str:
        return f"{self.low:g}…{self.high:g}"


def _check_declared(stream: SliceStream, window: tuple[float, float], values: Values) -> None:
    low, high = window
    margin = (high - low) / 4  # interpolation may ring a little
    if not values.within(low - margin, high + margin) or values.high < low + (high - low) / 200:
        cause = f'with intensity "{stream.file.intensity}" its values come to {values} HU'
        remedy = f'Name the stored range too, as in "0:255={low:g}:{high:g}", or "hu" if they are HU already.'
        raise VolumeError(f"{cause}, so they were not stored in the range assumed", remedy, source=stream.file.path)


def _check_hu(stream: SliceStream, values: Values) -> None:
    wide = bool(np.sort(voxel_spacing(stream.affine) * stream.shape)[1] >= BODY_WIDTH_MM)
    if diagnosis := _diagnose(values, wide=wide, in_bytes=stream.dtype.itemsize == 1 and not stream.is_rescaled):
        cause, remedy = diagnosis
        raise VolumeError(f"its values ({values}) are not HU: {cause}", remedy, source=stream.file.path)
    is_error = True
    if values.low == values.high and (wide or values.low < -900):  # a small crop may hold one tissue
        doubt = "are all alike, so it is blank. Export the scan again."
    elif (values.low >= 0 and values.share(255, math.inf) > 0.02) or _shifted_up(values):
        doubt = "may not be HU, as they show no air. If they are raw, declare the intercept (often -1024)."
        is_error = _shifted_up(values)  # otherwise it is more likely a crop of bone
    elif wide and -700 < values.low < values.high and values.share(values.low, values.low + 1) > 0.1:
        doubt = "seem to be cut to a narrow window, which hides air and lung. Give the original scan."
    elif wide and _is_masked_map(values):
        doubt = "may not be HU: inside a flat background none is negative, as in a perfusion or iodine map."
    else:
        return
    stream.doubt(f"Its values ({values}) {doubt} {TRUST}", is_error=is_error)


def _diagnose(values: Values, *, wide: bool, in_bytes: bool) -> tuple[str, str] | None:
    """The likely cause and its remedy, if the values cannot be HU."""
    if values.low == values.high == 0:
        return "it is blank", f"Export the scan again. {TRUST}"
    if values.within(-0.25, 1.25):
        return "they look scaled to 0…1, or it is a mask", DECLARE_WINDOW
    if values.within(-25, 25) and values.low < 0 and abs(values.sample.mean()) < 2 and values.sample.std() < 2:
        remedy = f'Give the original scan, or declare both ranges, as in intensity "-1:1=-1000:400". {TRUST}'
        return "they look standardised, or scaled to -1…1", remedy
    if _rescaled_twice(values):
        remedy = "Declare intercept 0 if the stored values are HU already, or the intercept that brings air to -1000."
        return "they lie far below air, as if the intercept was applied twice", f"{remedy} {TRUST}"
    never_negative = _never_negative(values, wide=wide)
    if in_bytes or (never_negative and values.high <= 255):
        return "they look scaled to 8 bits (0…255), or it is a mask", DECLARE_WINDOW
    if never_negative or ((wide or values.low < -1020) and _shifted_up(values)):  # or it may be a crop of skull
        remedy = "For a CT, declare its slope and intercept (often 1 and -1024). Other modalities are not supported."
        return "they look like raw unsigned CT values that were never rescaled, or an MRI", f"{remedy} {TRUST}"
    return None


def _rescaled_twice(values: Values) -> bool:
    """Nothing is thinner than air. Scanners pad below it, but with one value, and around a body."""
    deep = values.sample[values.sample < -1250]
    if deep.size < 0.01 * values.sample.size:
        return False
    levels, counts = np.unique(deep.round(), return_counts=True)
    varied = int(counts[np.abs(levels - levels[counts.argmax()]) > 2].sum()) / values.sample.size
    return values.high < -500 or varied > max(0.01, 2 * values.share(-200, 300))


def _never_negative(values: Values, *, wide: bool) -> bool:
    """Whether negative values are lacking in a way that a small crop of soft tissue or bone does not explain."""
    if values.low == values.high:
        return False
    if wide and values.share(-math.inf, -30) < 0.001:
        return True
    if values.low < 0:
        return False
    # Noise thins out towards its extremes. Only a scale with hard ends piles up on them.
    at_ends = values.count(0, 1) + (values.count(255, 256) if values.high == 255 else 0)
    return (
        at_ends >= max(10, 0.001 * values.sample.size)
        or values.share(850, 1200) > 0.7
        or values.share(2000, math.inf) > 0.5
    )


def _is_masked_map(values: Values) -> bool:
    """A body has fat, and skin that blends into air. A map of another quantity starts at 0, and piles up there."""
    inside = values.sample[values.sample > values.low]
    if values.low > -900 or not inside.size or not 0 <= inside.min() < 1:
        return False
    return len(np.unique(inside)) > 20 and float(np.mean(inside < 1)) > 0.02


def _shifted_up(values: Values) -> bool:
    """Air near 0 and tissue near 1000, with nothing negative but noise and padding."""
    padding = values.share(values.low, values.low + 1) if -950 < values.low < -250 else 0
    return (
        values.share(-1020, -250) - padding < 0.001
        and values.share(-100, 100) > 0.05
        and values.share(850, 1200) > max(0.05, 2 * values.share(450, 800))
    )
