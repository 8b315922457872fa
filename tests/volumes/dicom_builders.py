"""DICOM files for tests, written with pydicom."""

from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

ENCODERS = {
    uid.JPEGLosslessSV1: lambda a: imagecodecs.jpeg8_encode(a.view("u2"), lossless=True, predictor=1, bitspersample=16),
    uid.JPEGLSLossless: lambda a: imagecodecs.jpegls_encode(a.view("u2")),
    uid.JPEG2000Lossless: lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True),
}
STUDY = {  # what the standard asks of an image, beyond what reading it needs
    **dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber"], ""),
    **{"PatientName": "Test^Phantom", "StudyID": "1", "StudyDate": "20200101", "StudyTime": "120000"},
    "SliceThickness": 2,
}


def body(slices=6, rows=12, columns=10, seed=0):
    """HU indexed [slice, row, column]: noisy tissue in air, with no symmetry."""
    hu = np.full((slices, rows, columns), -1000, np.int16)
    hu[:, 2:-1, 1:-3] = np.random.default_rng(seed).integers(-200, 300, (slices, rows - 3, columns - 4))
    return hu


def image(stored, position=(0, 0, 0), syntax=uid.ExplicitVRLittleEndian, **tags):
    """A CT image of one frame or several. A tag given as None is left out."""
    frames = stored.reshape(-1, *stored.shape[-2:])
    tags = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientID": "007",
        "StudyInstanceUID": "1.2.3",
        "FrameOfReferenceUID": "1.2.3.99",
        "SeriesNumber": 1,
        "SeriesInstanceUID": f"{tags.get('StudyInstanceUID', '1.2.3')}.{tags.get('SeriesNumber') or 1}",
        "ImagePositionPatient": None if position is None else [round(float(x), 6) for x in position],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.8, 0.6],
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
        "Rows": frames.shape[1],
        "Columns": frames.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(stored.dtype.kind == "i"),
        **tags,
    }
    dataset = Dataset()
    dataset.update({name: value for name, value in tags.items() if value is not None})
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax == uid.RLELossless else syntax
    if syntax in ENCODERS:
        dataset.add_new("PixelData", "OB", encapsulate([ENCODERS[syntax](frame) for frame in frames]))
    else:
        dataset.add_new(
            "PixelData", "OW", (frames.byteswap() if syntax == uid.ExplicitVRBigEndian else frames).tobytes()
        )
    if syntax == uid.RLELossless:
        dataset.compress(syntax, encoding_plugin="pydicom")
    return dataset


def save(dataset, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, stored=None, positions=None, prefix="", **tags):
    """A file for each slice, in the slices' order. The names sort in another order, and have no suffix."""
    stored = body() if stored is None else stored
    positions = [(-5, -7, 10 + 2 * index) for index in range(len(stored))] if positions is None else positions
    names = np.random.default_rng(len(stored)).permutation(len(stored))
    return [
        save(
            image(values, position, **{"InstanceNumber": index + 1, **tags}), Path(folder) / f"{prefix}IM{names[index]}"
        )
        for index, (values, position) in enumerate(zip(stored, positions, strict=True))
    ]


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def enhanced(stored, positions, intercepts, **tags):
    """An enhanced multi-frame image, which holds its geometry and rescaling in functional groups alone."""
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[0.8, 0.6])],
    )
    own = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=list(position))],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=intercept)],
        )
        for position, intercept in zip(positions, intercepts, strict=True)
    ]
    absent = dict.fromkeys(["ImageOrientationPatient", "PixelSpacing", "RescaleSlope", "RescaleIntercept"])
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own}
    tags = {"SOPClassUID": uid.EnhancedCTImageStorage, "NumberOfFrames": len(stored), **absent, **groups, **tags}
    return image(stored, None, **tags)
