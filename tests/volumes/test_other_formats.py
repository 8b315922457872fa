"""NRRD, MetaImage, NumPy files and picture stacks."""

import gzip
import io
import tracemalloc
import zipfile
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.spatial.transform import Rotation

from ctvlp.errors import InputWarning, VolumeError
from ctvlp.volumes import CTVolumeProcessor, ScanFile, load_volume
from ctvlp.volumes.io.itk import data_files
from tests.volumes.dicom_builders import body, write_series

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")

HU = body(12)
STACK = {"spacing": "0.6 0.8 2", "orientation": "LPS"}
ARRAY = {"spacing": "2 0.8 0.6", "orientation": "SPL"}
IDENTITY = "TransformMatrix = 1 0 0 0 1 0 0 0 1\n"
DIRECTIONS = "space: left-posterior-superior\nspace directions: (0.6,0,0) (0,0.8,0) (0,0,2)"


def itk_image(hu=HU):
    image = sitk.GetImageFromArray(hu)
    image.SetSpacing((0.6, 0.8, 2))
    image.SetOrigin((-5, -7, 10))
    return image


def nrrd(path, data, sizes="10 12 12", encoding="raw", endian="little", geometry=DIRECTIONS):
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\n{geometry}\nendian: {endian}\nencoding: {encoding}\n\n"
    )
    path.write_bytes(header.encode() + data)
    return path


def meta(path, data, sizes="10 12 12", extra="ElementSpacing = 0.6 0.8 2", source="LOCAL", axes=IDENTITY):
    header = f"NDims = 3\nDimSize = {sizes}\nElementType = MET_SHORT\n{axes}{extra}\nElementDataFile = {source}\n"
    path.write_bytes(header.encode() + data)
    return path


def pictures(folder, values=None, suffix="png"):
    folder.mkdir(exist_ok=True)
    for index, slice_ in enumerate((HU + 1024).astype(np.uint16) if values is None else values):
        Image.fromarray(slice_).save(folder / f"slice{index + 1}.{suffix}")
    return folder


def npy_claiming(shape):
    data = io.BytesIO()
    np.lib.format.write_array_header_1_0(data, {"descr": "<i2", "fortran_order": False, "shape": shape})
    return data.getvalue() + bytes(100)


def test_one_scan_in_every_format_is_one_tensor(tmp_path):
    scans = [itk_image(), write_series(tmp_path / "dicom", HU)[0].parent]
    for suffix in ("nii.gz", "nrrd", "nhdr", "mha", "mhd"):
        for compressed in (False, True):
            scans.append(tmp_path / f"{compressed}.{suffix}")
            sitk.WriteImage(itk_image(), scans[-1], compressed)
    np.save(tmp_path / "c.npy", HU)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(HU.astype(">f4")))
    np.save(tmp_path / "channel.npy", HU[None])
    np.savez_compressed(tmp_path / "z.npz", HU, spacing=np.ones(3))
    scans += [ScanFile(tmp_path / name, **ARRAY) for name in ("c.npy", "fortran.npy", "channel.npy", "z.npz")]
    first, *pages = map(Image.fromarray, (HU + 1024).astype(np.uint16))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=pages)
    scans += [ScanFile(path, intercept=-1024, **STACK) for path in (pictures(tmp_path / "png"), tmp_path / "pages.tif")]

    processor = CTVolumeProcessor(size=dict(zip(("depth", "height", "width"), HU.shape, strict=True)))
    for scan in scans:
        resampled = processor.resample(scan)
        np.testing.assert_array_equal(resampled.voxels, HU, err_msg=str(scan))
        assert resampled.source_spacing == pytest.approx((2, 0.8, 0.6))


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_oblique_geometry_is_as_nibabel_reads_it_from_nifti(tmp_path, suffix):
    image = itk_image()
    image.SetDirection(Rotation.from_euler("xyz", [20, -100, 45], degrees=True).as_matrix().ravel())
    for name in ("a.nii", f"a.{suffix}"):
        sitk.WriteImage(image, tmp_path / name)
    for scan in (image, tmp_path / f"a.{suffix}"):
        np.testing.assert_allclose(load_volume(scan).affine, nibabel.load(tmp_path / "a.nii").affine, atol=1e-4)


def test_nrrd_in_ras_and_centimetres(tmp_path):
    geometry = (
        'space: right-anterior-superior\nspace directions: (0.1,0,0) (0,0.2,0) (0,0,0.3)\nspace units: "cm" "cm" "cm"'
    )
    volume = load_volume(nrrd(tmp_path / "a.nrrd", HU.tobytes(), geometry=geometry))
    np.testing.assert_allclose(volume.affine, np.diag([1, 2, 3, 1]))


def test_unusual_encodings(tmp_path):
    for index, values in enumerate(HU):
        (tmp_path / f"s{index:02}.raw").write_bytes(values.tobytes())
    swapped = HU.astype(">i2").tobytes()
    for path in (
        nrrd(tmp_path / "big.nrrd", gzip.compress(swapped), encoding="gz", endian="big"),
        nrrd(tmp_path / "text.nrrd", " ".join(map(str, HU.ravel())).encode(), encoding="ascii"),
        meta(tmp_path / "big.mha", swapped, extra="ElementSpacing = 1 1 1\nElementByteOrderMSB = True"),
        meta(tmp_path / "list.mhd", "".join(f"s{index:02}.raw\n" for index in range(12)).encode(), source="LIST"),
        meta(tmp_path / "pattern.mhd", b"", source="s%02d.raw 0 11 1"),
    ):
        np.testing.assert_array_equal(load_volume(path).array, HU.T, err_msg=path.name)


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
@pytest.mark.parametrize(("lines", "skipped"), [(2, 0), (0, 7), (1, 3)])
def test_nrrd_skips_lines_before_it_decompresses_and_bytes_after(tmp_path, encoding, lines, skipped):
    data = b"x" * skipped + HU.tobytes()
    data = b"a line\n" * lines + (gzip.compress(data) if encoding == "gzip" else data)
    geometry = f"{DIRECTIONS}\nline skip: {lines}\nbyte skip: {skipped}"
    path = nrrd(tmp_path / "a.nrrd", data, encoding=encoding, geometry=geometry)
    np.testing.assert_array_equal(load_volume(path).array, HU.T)


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ("", "LPS"),
        ("AnatomicalOrientation = ???\n", "LPS"),
        ("AnatomicalOrientation = RAS\n", "LPI"),
        ("AnatomicalOrientation = ASL\n", "PIR"),
        (f"{IDENTITY}AnatomicalOrientation = LPI\n", "LPS"),
    ],
)
def test_a_metaimages_guessed_orientation_draws_a_warning_until_it_is_declared(tmp_path, axes, expected):
    path = meta(tmp_path / "a.mha", HU.tobytes(), axes=axes)
    with pytest.warns(InputWarning, match=f"taken to be {expected}"):
        volume = load_volume(path)
    assert volume.orientation == expected and volume.spacing == pytest.approx((0.6, 0.8, 2))
    assert load_volume(path, orientation="RAS").orientation == "RAS"


@pytest.mark.parametrize("space", ["space dimension: 3", "space: scanner-xyz", "space: 3D-right-handed"])
def test_a_nrrd_in_no_anatomical_space_draws_a_warning(tmp_path, space):
    geometry = DIRECTIONS.replace("space: left-posterior-superior", space)
    with pytest.warns(InputWarning, match="no anatomical space"):
        load_volume(nrrd(tmp_path / "a.nrrd", HU.tobytes(), geometry=geometry))


@pytest.mark.parametrize("space", ["LAS", "left-anterior-superior"])
def test_a_nrrd_in_las_space_keeps_its_sides(tmp_path, space):
    geometry = DIRECTIONS.replace("left-posterior-superior", space)
    assert load_volume(nrrd(tmp_path / "a.nrrd", HU.tobytes(), geometry=geometry)).orientation == "LAS"


def test_a_series_that_cannot_apply_draws_a_warning(tmp_path):
    with pytest.warns(InputWarning, match="series applies only"):
        load_volume(nrrd(tmp_path / "a.nrrd", HU.tobytes()), series=2)


def test_geometry_is_never_guessed(tmp_path):
    np.save(tmp_path / "a.npy", HU)
    for path, missing in (
        (nrrd(tmp_path / "a.nrrd", HU.tobytes(), geometry="spacings: 1 1 2"), "no valid orientation"),
        (meta(tmp_path / "a.mha", HU.tobytes(), extra="BinaryData = True"), "no valid spacing"),
        (tmp_path / "a.npy", "spacing or orientation"),
        (pictures(tmp_path / "png"), "spacing or orientation"),
    ):
        with pytest.raises(VolumeError, match=missing):
            load_volume(path)


def test_a_detached_header_names_its_data(tmp_path):
    sitk.WriteImage(itk_image(), tmp_path / "a.mhd")
    assert data_files(tmp_path / "a.mhd") == [tmp_path / "a.raw"]
    (tmp_path / "a.raw").unlink()
    with pytest.raises(VolumeError, match=r"a\.raw, which is missing"):
        load_volume(tmp_path / "a.mhd")


@pytest.mark.parametrize(("shape", "message"), [((2048, 2048, 2048), "over the limit"), ((900, 900, 900), "cut short")])
def test_a_false_size_is_not_allocated(tmp_path, shape, message):
    sizes, noise = " ".join(map(str, shape)), np.random.default_rng(0).bytes(2_000_000)
    (tmp_path / "a.npy").write_bytes(npy_claiming(shape))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ct.npy", npy_claiming(shape))
    paths = [
        nrrd(tmp_path / "raw.nrrd", noise, sizes),
        nrrd(tmp_path / "gzip.nrrd", gzip.compress(noise, 0), sizes, "gzip"),
        nrrd(tmp_path / "text.nrrd", b"1 2 3 " * 300_000, sizes, "ascii"),
        meta(tmp_path / "raw.mha", noise, sizes),
        meta(tmp_path / "zlib.mha", zlib.compress(noise, 0), sizes, "CompressedData = True"),
        meta(tmp_path / "skip.mha", noise, sizes, "HeaderSize = -1"),
        tmp_path / "a.npy",
        tmp_path / "a.npz",
    ]
    tracemalloc.start()
    try:
        for path in paths:
            with pytest.raises(VolumeError, match=f"{path.name}: .*{message}"):
                load_volume(path, **STACK)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.npz"])
@pytest.mark.parametrize("damage", ["cut", "changed", "garbage"])
def test_damaged_compressed_files_are_refused(tmp_path, name, damage):
    path = tmp_path / name
    np.savez_compressed(path, HU) if name == "a.npz" else sitk.WriteImage(itk_image(), path, True)
    data = path.read_bytes()
    changed = data[:-400] + bytes([data[-400] ^ 1]) + data[-399:]
    path.write_bytes({"cut": data[:-200], "changed": changed, "garbage": b"not a scan\n" * 20}[damage])
    with pytest.raises(VolumeError, match=name):
        load_volume(path, **STACK)


def test_colour_and_two_dimensions_are_refused():
    with pytest.raises(VolumeError, match="3 values a voxel"):
        load_volume(sitk.Image([4, 4, 4], sitk.sitkVectorUInt8, 3))
    with pytest.raises(VolumeError, match="2D"):
        load_volume(sitk.Image([4, 4], sitk.sitkInt16))


def test_an_npz_of_several_arrays(tmp_path):
    np.savez(tmp_path / "usual.npz", mask=HU > 0, ct=HU)
    np.testing.assert_array_equal(load_volume(tmp_path / "usual.npz", **ARRAY).array, HU)
    np.savez(tmp_path / "two.npz", a=HU, b=HU[::-1])
    with pytest.raises(VolumeError, match="Set series to one of: a, b"):
        load_volume(tmp_path / "two.npz", **ARRAY)
    np.testing.assert_array_equal(load_volume(tmp_path / "two.npz", series="b", **ARRAY).array, HU[::-1])


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", HU.astype(object), allow_pickle=True)
    with pytest.raises(VolumeError, match="pickled"):
        load_volume(tmp_path / "a.npy", **ARRAY)


def test_grey_saved_as_rgb_needs_its_window(tmp_path):
    grey = ((HU + 1000) // 8).astype(np.uint8)
    folder = pictures(tmp_path, np.repeat(grey[..., None], 3, axis=3), "bmp")
    with pytest.raises(VolumeError, match="255"):
        load_volume(folder, **STACK)
    np.testing.assert_allclose(load_volume(folder, intensity="-1000:1040", **STACK).array, grey.T * 8.0 - 1000)


def test_a_gap_in_the_numbering_or_a_stray_picture_is_reported(tmp_path):
    (pictures(tmp_path) / "slice5.png").rename(tmp_path / "preview.png")
    with pytest.warns(InputWarning, match="not named alike"):
        load_volume(tmp_path, intercept=-1024, **STACK)
    (tmp_path / "preview.png").unlink()
    with pytest.warns(InputWarning, match=r"between slice4\.png and slice6\.png"):
        load_volume(tmp_path, intercept=-1024, **STACK)


@pytest.mark.parametrize(
    ("picture", "message"),
    [(Image.new("I;16", (5, 5)), "5 × 5"), (Image.new("RGB", (10, 12), "red"), "colour"), (None, "cannot be read")],
)
def test_a_picture_that_is_no_slice_is_named(tmp_path, picture, message):
    path = pictures(tmp_path) / "slice5.png"
    picture.save(path) if picture else path.write_bytes(path.read_bytes()[:90])
    with pytest.raises(VolumeError, match=rf"slice5\.png: .*{message}"):
        load_volume(tmp_path, intercept=-1024, **STACK)
