"""Time `load_volume` on DICOM folders beside SimpleITK's series reader, one thread each.

    python benchmarks/dicom_speed.py FOLDER...

Each folder holds one series. The first is also rewritten as 300 slices, plain and in three lossless compressions.
Both readers start from the folder's name and end with a NumPy array in HU. Times are CPU seconds, the best of five.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

from ctvlp.volumes import load_volume

ENCODERS = {
    uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(values, lossless=True, predictor=1, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
}


def ours(folder: Path) -> np.ndarray:
    return load_volume(folder).array.T


def theirs(folder: Path) -> np.ndarray:
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(folder)))
    return sitk.GetArrayFromImage(reader.Execute())


def seconds(read: Callable[[Path], np.ndarray], folder: Path) -> float:
    start = time.process_time()
    read(folder)
    return time.process_time() - start


def rewritten(source: Path, scratch: Path, slices: int) -> Iterator[Path]:
    """The series repeated to the length of a thin-slice chest, once for each transfer syntax."""
    for syntax in (uid.ExplicitVRLittleEndian, *ENCODERS, uid.RLELossless):
        images = [pydicom.dcmread(path) for path in sorted(source.iterdir())]
        for image in images:
            values = image.pixel_array
            if syntax in ENCODERS:
                image.add_new("PixelData", "OB", encapsulate([ENCODERS[syntax](values.view(np.uint16))]))
            elif syntax == uid.RLELossless:
                image.compress(syntax, values)
            else:
                image.add_new("PixelData", "OW", values.tobytes())
            image.file_meta.TransferSyntaxUID = syntax
        folder = scratch / syntax.keyword
        folder.mkdir()
        for index in range(slices):
            image = images[index % len(images)]
            image.ImagePositionPatient, image.InstanceNumber = [0, 0, index], index + 1
            image.SOPInstanceUID = uid.generate_uid()
            image.save_as(folder / f"{index}.dcm", enforce_file_format=True)
        yield folder


def compare(folder: Path, repeats: int) -> None:
    volume = ours(folder)
    if not np.array_equal(volume, theirs(folder)):
        raise SystemExit(f"{folder}: the readers disagree")
    mine, peer = np.min([(seconds(ours, folder), seconds(theirs, folder)) for _ in range(repeats)], axis=0)
    print(f"{folder.name[:28]:28} {volume.shape!s:16} {mine:7.3f} {peer:9.3f} {peer / mine:7.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--slices", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    print(f"{'series':28} {'shape':16} {'ctvlp':>7} {'SimpleITK':>9} {'speed-up':>8}")
    for folder in args.folders:
        compare(folder, args.repeats)
    with tempfile.TemporaryDirectory() as scratch:
        for folder in rewritten(args.folders[0], Path(scratch), args.slices):
            compare(folder, args.repeats)


if __name__ == "__main__":
    main()
