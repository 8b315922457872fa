"""Small scans with known contents."""

from itertools import permutations, product

import nibabel
import numpy as np
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform

from ctvlp.volumes import CTVolumeProcessor, Volume

ORIENTATIONS = ["".join(order) for letters in product("LR", "PA", "SI") for order in permutations(letters)]


def lps_affine(spacing=(1.0, 1.0, 1.0), origin=(0.0, 0.0, 0.0)):
    return nibabel.affines.from_matvec(np.diag(np.multiply(spacing, (-1.0, -1.0, 1.0))), origin)


def noise_volume(shape=(12, 10, 8), spacing=(0.75, 1.0, 2.5), seed=0):
    """Noise from below air to dense bone, stored LPS."""
    array = np.random.default_rng(seed).integers(-1100, 1300, shape).astype(np.int16)
    return Volume(array, lps_affine(spacing, (20, -30, 400)))


def stored_as(volume, orientation):
    """The same voxels at the same places, in another axis order."""
    change = ornt_transform(io_orientation(volume.affine), axcodes2ornt(orientation))
    return Volume(apply_orientation(volume.array, change), volume.affine @ inv_ornt_aff(change, volume.array.shape))


def positions(shape, affine):
    """RAS mm of every voxel, indexed (i, j, k, xyz)."""
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def write_nifti(path, volume, **fields):
    """Save uncompressed, then set raw header fields."""
    volume.save(path)
    data = path.read_bytes()
    header = nibabel.Nifti1Header(data[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    return path


def processor_of(size, spacing=None, **settings):
    """From (depth, height, width) tuples."""

    def named(values):
        return dict(zip(("depth", "height", "width"), values, strict=True))

    return CTVolumeProcessor(size=named(size), spacing=spacing and named(spacing), **settings)
