"""A quick look at a scan, for cohorts too large to decode before training."""

import math
import os

from ctvlp.volumes.io.reading import Scan, open_scan

_LARGEST_HEADER = 2**20


def probe_scan(scan: Scan) -> None:
    """Raise `VolumeError` for a file that is missing, is no 3D scan, or is cut short. Values are not checked."""
    stream = open_scan(scan)
    if not stream.file.path.name.lower().endswith(".nii.gz") or not stream.file.path.is_file():
        return
    with stream.file.path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")  # a whole gzip file ends with its content's length, mod 2**32
    if (length - math.prod(stream.shape) * stream.dtype.itemsize) % 2**32 > _LARGEST_HEADER:
        for _ in stream.read():
            pass
