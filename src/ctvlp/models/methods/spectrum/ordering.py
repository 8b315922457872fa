"""The paper's burden order: one coordinate per study, fitted to the gaps between pairs."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def fit_burden_order(low: ArrayLike, high: ArrayLike, gaps: ArrayLike, count: int) -> NDArray[np.float64]:
    """Coordinates in 0…1 whose differences ``x[high] − x[low]`` best match `gaps`. A study in no pair gets NaN."""
    low, high = np.asarray(low, dtype=int), np.asarray(high, dtype=int)
    coordinates = np.full(count, np.nan)
    if len(related := np.union1d(low, high)):
        design = (related == high[:, None]).astype(float) - (related == low[:, None])
        fitted = np.linalg.lstsq(design, np.asarray(gaps, dtype=float))[0]
        coordinates[related] = (fitted - fitted.min()) / (np.ptp(fitted) or 1)
    return coordinates
