import csv

import nibabel as nib
import numpy as np

from ctvlp.data import finding_names
from ctvlp.volumes import CTVolumeProcessor


def processor(side=8, **settings):
    return CTVolumeProcessor(size={"depth": side, "height": side + 2, "width": side + 4}, **settings)


def affine(spacing=(0.8, 0.9, 2.0), origin=(10, -20, 30)):
    return nib.affines.from_matvec(np.diag(spacing), origin)


def hounsfield(seed, shape=(12, 14, 10)):
    return np.random.default_rng(seed).integers(-1000, 400, shape).astype(np.int16)


def save(path, array, **geometry):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(array, affine(**geometry)).to_filename(path)
    return path


def scan(path, seed=0, **geometry):
    return save(path, hounsfield(seed), **geometry)


def table(path, header, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def column(data, name):
    return [value for split in data.values() for value in split[name]]


def content(data):
    return finding_names(data), {name: split.to_list() for name, split in data.items()}
