"""DICOM SEG, RTSTRUCT and .seg.nrrd, written by highdicom or by hand."""

import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.dataset import FileMetaDataset
from pydicom.sr.coding import Code
from scipy.spatial.transform import Rotation

from ctvlp.errors import InputWarning, VolumeError
from ctvlp.volumes import CTVolumeProcessor, ScanFile, Volume, load_mask, load_volume, organ_masks
from ctvlp.volumes.mask_formats.segments import name_key
from tests.volumes.dicom_builders import STUDY, body, item, save, write_series

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")

SHAPE = (8, 13, 11)  # a frame's bits fill no whole number of bytes
LABELS = np.zeros(SHAPE, np.uint8)
LABELS[1:4, 2:7, 1:4], LABELS[6, 3, 2], LABELS[2:7, 8:12, 5:10] = 1, 1, 2
NAMES = {1: "Lung_R", 2: "Heart"}
TILTED = [(-5, -7 + 0.7 * k, 10 + 2 * k) for k in range(8)]
UNEVEN = [(-5, -7, z) for z in (0, 2, 4, 6, 9.1, 12.2, 15.3, 18.4)]


def scan_in(folder, positions=None, **tags):
    paths = write_series(folder / "ct", body(*SHAPE), positions, **STUDY, **tags)
    return load_volume(folder / "ct"), list(map(pydicom.dcmread, paths))


def own_grid(scan):
    return CTVolumeProcessor(size=dict(zip(("depth", "height", "width"), SHAPE, strict=True))).resample(scan)


def seg(path, images, pixels=LABELS, kind="BINARY", names=NAMES, **options):
    hd, tissue = pytest.importorskip("highdicom"), Code("85756007", "SCT", "Tissue")
    segments = [hd.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL") for number, name in names.items()]
    facts = uid.generate_uid(), options.pop("number", 7), uid.generate_uid(), 1, "maker", "model", "1", "1"
    hd.seg.Segmentation(images, pixels, kind, segments, *facts, **options).save_as(path)
    return path


class TestSeg:
    @pytest.mark.parametrize("positions", [None, TILTED])
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"omit_empty_frames": False, "transfer_syntax_uid": uid.ImplicitVRLittleEndian},
            {"kind": "LABELMAP", "transfer_syntax_uid": uid.RLELossless},
            {"kind": "FRACTIONAL", "pixels": np.stack([LABELS == 1, LABELS == 2], axis=-1) * 0.3 + 0.3},
        ],
    )
    def test_every_kind_gives_its_voxels_and_names(self, tmp_path, positions, options):
        scan, images = scan_in(tmp_path, positions)
        mask = load_mask(seg(tmp_path / "seg", images, **options), like=scan)
        np.testing.assert_array_equal(mask.array.T, LABELS)
        assert mask.names == NAMES

    def test_on_uneven_slices_each_voxel_takes_the_nearest(self, tmp_path):
        scan, images = scan_in(tmp_path, UNEVEN)
        mask = load_mask(seg(tmp_path / "seg", images), like=scan).array.T
        distances = np.abs(np.linspace(0, 18.4, len(mask))[:, None] - np.array(UNEVEN)[:, 2])
        clear = distances.min(axis=1) < 0.8
        np.testing.assert_array_equal(mask[clear] == 2, LABELS[distances.argmin(axis=1)][clear] == 2)

    def test_lone_slices_stay_thin_when_the_spacing_is_not_stated(self, tmp_path):
        scan, images = scan_in(tmp_path)
        labels = LABELS * np.isin(range(8), (2, 6))[:, None, None].astype(np.uint8)
        dataset = pydicom.dcmread(seg(tmp_path / "seg", images, labels))
        del dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices
        np.testing.assert_array_equal(load_mask(save(dataset, tmp_path / "seg"), like=scan).array.T, labels)

    def test_overlapping_segments(self, tmp_path):
        scan, images = scan_in(tmp_path)
        path = seg(tmp_path / "seg", images, np.stack([LABELS == 1, LABELS > 0], -1), names={1: "tumor", 2: "liver"})
        with pytest.warns(InputWarning, match="hide part of liver"):
            np.testing.assert_array_equal(load_mask(path, like=scan).array.T, LABELS)
        np.testing.assert_array_equal(load_mask(path, like=scan, names={9: "Liver"}).array.T, 9 * (LABELS > 0))
        np.testing.assert_array_equal(organ_masks(path, ["liver", "tumor"], own_grid(scan)), [LABELS > 0, LABELS == 1])

    def test_it_is_found_beside_its_scan_and_several_need_a_choice(self, tmp_path):
        scan, images = scan_in(tmp_path)
        seg(tmp_path / "a", images)
        np.testing.assert_array_equal(load_mask(tmp_path, like=scan).array.T, LABELS)
        seg(tmp_path / "b", images, LABELS[::-1], number=8)
        with pytest.raises(VolumeError, match="2 DICOM masks"):
            load_mask(tmp_path, like=scan)
        np.testing.assert_array_equal(load_mask(ScanFile(tmp_path, series=8), like=scan).array.T, LABELS[::-1])

    def test_another_scans_and_a_cut_one_are_refused(self, tmp_path):
        scan, images = scan_in(tmp_path)
        path = seg(tmp_path / "seg", images)
        with pytest.raises(VolumeError, match="does not overlap"):
            load_mask(path, like=Volume(scan.array, np.diag([1, 1, -1, 1]) @ scan.affine))
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(VolumeError, match="cut short"):
            load_mask(path, like=scan)

    def test_labels_saved_as_plain_images(self, tmp_path):
        write_series(tmp_path / "mask", LABELS.astype(np.int16), Modality="SEG", RescaleType="US")
        np.testing.assert_array_equal(load_mask(tmp_path / "mask", like=scan_in(tmp_path)[0]).array.T, LABELS)


def rtstruct(path, scan, rois):
    """`rois` holds each name's outlines, as (slice, points in pixels). They are numbered 3, 4, ..."""

    def contour(k, points):
        mm = (np.diag([-1, -1, 1, 1]) @ scan.affine @ [*np.transpose(points), [k] * len(points), [1] * len(points)])[:3]
        return item(ContourGeometricType="CLOSED_PLANAR", ContourData=mm.T.round(4).ravel().tolist())

    dataset = item(Modality="RTSTRUCT", SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID=uid.generate_uid())
    dataset.StructureSetROISequence = [item(ROINumber=number, ROIName=name) for number, name in enumerate(rois, 3)]
    dataset.ROIContourSequence = [
        item(ReferencedROINumber=number, ContourSequence=[contour(*outline) for outline in outlines])
        for number, outlines in reversed(list(enumerate(rois.values(), 3)))
    ]
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return save(dataset, path)


def box(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


class TestRtstruct:
    @pytest.mark.parametrize("seed", range(6))
    def test_any_outline_on_any_grid_fills_as_matplotlib_does(self, tmp_path, seed):
        rng, affine = np.random.default_rng(seed), np.diag([0.6, 0.8, 2.5, 1])
        affine[1, 2] = seed % 2  # a tilted gantry
        affine[:3] = Rotation.from_quat(rng.normal(size=4)).as_matrix() @ affine[:3] + np.outer(
            rng.normal(0, 50, 3), [0, 0, 0, 1]
        )
        scan, expected, outlines = Volume(np.zeros((30, 24, 6)), affine), np.zeros((30, 24, 6), bool), []
        for k in (1, 2, 3, 5):
            angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
            points = (13, 12) + rng.uniform(3, 15, (9, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
            outlines.append((k, points))
            expected[..., k] = Polygon(points).contains_points(np.argwhere(expected[..., k] == 0)).reshape(30, 24)
        found = load_mask(rtstruct(tmp_path / "rt", scan, {"GTV": outlines}), like=scan).array == 3
        assert not (expected & ~found).any() and (found & ~expected).sum() <= 8  # centres that all but touch a line

    def test_holes_names_and_outlines_through_pixel_centres(self, tmp_path):
        scan, _ = scan_in(tmp_path)
        ring = [(k, outline) for k in (1, 2, 3) for outline in (box(0.5, 0.5, 6.5, 7.5), box(2.5, 2.5, 4.5, 3.5))]
        path = rtstruct(tmp_path / "rt", scan, {"Left Lung": ring, "Oesophagus": [(6, box(2, 3, 4, 9))], "Empty": []})
        expected = np.zeros(SHAPE, int)
        expected[1:4, 1:8, 1:7], expected[1:4, 3, 3:5], expected[6, 3:10, 2:5] = 3, 0, 4
        mask = load_mask(path, like=scan)
        np.testing.assert_array_equal(mask.array.T, expected)
        assert mask.names == {3: "Left Lung", 4: "Oesophagus", 5: "Empty"}
        with pytest.warns(InputWarning, match="no segment named heart"):
            found = organ_masks(path, ["lung", "esophagus", "heart"], own_grid(scan))
        np.testing.assert_array_equal(found, [expected == 3, expected == 4, expected < 0])

    def test_a_finer_grid_gets_no_empty_slices(self, tmp_path):
        scan, _ = scan_in(tmp_path)
        path = rtstruct(tmp_path / "rt", scan, {"a": [(k, box(0.5, 0.5, 6.5, 7.5)) for k in (1, 2, 3)]})
        fine = Volume(np.zeros((11, 13, 24)), scan.affine @ np.diag([1, 1, 1 / 3, 1]))
        assert np.flatnonzero(load_mask(path, like=fine).array[3, 3]).tolist() == list(range(2, 11))

    def test_another_programs_file(self):
        grid = Volume(np.zeros((50, 40, 5)), [[-10, 0, 0, 245], [0, -10, 0, 195], [0, 0, 10, -210], [0, 0, 0, 1]])
        mask = load_mask(get_testdata_file("rtstruct.dcm", download=False), like=grid)
        assert mask.names[1] == "patient" and (mask.array == 1).sum(axis=(0, 1)).tolist() == [0, 1200, 1200, 1200, 0]


def slicer(path, layers, segments, encoding="raw"):
    """`layers` is indexed [slice, row, column, layer], and `segments` holds each one's fields."""
    several = layers.shape[-1] > 1
    header = [
        *("NRRD0004", "type: unsigned char", f"dimension: {3 + several}", "space: left-posterior-superior"),
        f"sizes: {' '.join(map(str, layers.shape[::-1][1 - several :]))}",
        f"space directions: {'none ' * several}(0.6,0,0) (0,0.8,0) (0,0,2)",
        *(f"kinds: {'list ' * several}domain domain domain", f"encoding: {encoding}", "space origin: (-5,-7,10)"),
        *(f"Segment{n}_{key}:={value}" for n, fields in enumerate(segments) for key, value in fields.items()),
    ]
    path.write_bytes("\n".join(header).encode() + b"\n\n" + layers.astype(np.uint8).tobytes())
    return path


class TestSlicer:
    @pytest.mark.parametrize(
        ("layers", "fields"),
        [
            ([LABELS], [{"Layer": 0, "LabelValue": 1}, {"Layer": 0, "LabelValue": 2}]),
            ([2 * (LABELS == 2), LABELS == 1], [{"Layer": 1, "LabelValue": 1}, {"Layer": 0, "LabelValue": 2}]),
            ([LABELS == 1, LABELS == 2], [{"Layer": 0, "LabelValue": 1}, {"Layer": 1, "LabelValue": 1}]),
            ([LABELS == 1, LABELS == 2], [{}, {}]),
        ],
    )
    def test_layers_and_names(self, tmp_path, layers, fields):
        scan, _ = scan_in(tmp_path)
        segments = [{"Name": name, **own} for name, own in zip(["Lung_R", "Hérz"], fields, strict=True)]
        path = slicer(tmp_path / "a.seg.nrrd", np.stack(layers, axis=-1), segments)
        mask = load_mask(path, like=scan)
        np.testing.assert_array_equal(mask.array.T, LABELS)
        assert mask.names == {1: "Lung_R", 2: "Hérz"}
        np.testing.assert_array_equal(organ_masks(path, ["lung"], own_grid(scan))[0], LABELS == 1)
        with pytest.raises(VolumeError, match=r"no segment named spleen.*Lung_R"):  # TotalSegmentator's label 1
            organ_masks(path, ["spleen"], own_grid(scan))

    def test_a_guessed_orientation_is_refused_until_it_is_declared(self, tmp_path):
        scan, _ = scan_in(tmp_path)
        path = slicer(tmp_path / "a.seg.nrrd", (LABELS == 1)[..., None], [{"Name": "Lung_R"}])
        path.write_bytes(path.read_bytes().replace(b"left-posterior-superior", b"scanner-xyz"))
        with pytest.raises(VolumeError, match="no anatomical space"):
            load_mask(path, like=scan)
        np.testing.assert_array_equal(load_mask(ScanFile(path, orientation="LPS"), like=scan).array.T, LABELS == 1)

    def test_default_names_leave_the_ids_to_the_user(self, tmp_path):
        scan, _ = scan_in(tmp_path)
        segments = [{"Name": f"Segment_{label}", "Layer": 0, "LabelValue": label} for label in (1, 2)]
        path = slicer(tmp_path / "a.seg.nrrd", LABELS[..., None], segments)
        for labels in ("v2", {"spleen": [1]}):
            np.testing.assert_array_equal(organ_masks(path, ["spleen"], own_grid(scan), labels)[0], LABELS == 1)
        np.testing.assert_array_equal(load_mask(path, like=scan, names={1: "a", 2: "b"}).array.T, LABELS)


def test_spellings_of_a_name():
    for same in (
        ["lung_left", "Lung L", "leftLung", "Lt lung"],
        ["rib_left_1", "Left rib 1"],
        ["vertebrae_L1", "L1 vertebrae"],
    ):
        assert len(set(map(name_key, same))) == 1, same
    different = [
        "lung_left",
        "lung_right",
        "Lungs-GTV",
        "Lungs",
        "vertebrae_L1",
        "vertebrae_T1",
        "vertebrae_T11",
        "vertebrae_T12",
    ]
    assert len(set(map(name_key, different))) == len(different)


@pytest.mark.parametrize("kind", ["seg", "rtstruct"])
def test_a_mask_of_another_frame_of_reference_or_patient_is_refused(tmp_path, kind):
    scan, images = scan_in(tmp_path)
    if kind == "seg":
        path = seg(tmp_path / "mask", images)
    else:
        dataset = pydicom.dcmread(rtstruct(tmp_path / "mask", scan, {"Heart": [(2, box(2, 3, 6, 9))]}))
        dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.2.3.99"
        dataset.ReferencedFrameOfReferenceSequence = [item(FrameOfReferenceUID=one) for one in ("1.8", "1.2.3.99")]
        dataset.PatientID = "007"
        path = save(dataset, tmp_path / "mask")
    assert load_mask(path, like=scan).array.any()
    for tags, cause in (
        ({"FrameOfReferenceUID": "1.9"}, r"\(1.2.3.99\) is not its scan's \(1.9\)"),
        ({"PatientID": "8"}, "another patient"),
    ):
        other = scan_in(tmp_path / next(iter(tags)), **tags)[0]
        with pytest.raises(VolumeError, match=cause):
            load_mask(path, like=other)
        with pytest.raises(VolumeError, match=cause):
            organ_masks(path, ["heart"], own_grid(other))


def test_a_fractional_seg_of_ones_is_binary(tmp_path):
    scan, images = scan_in(tmp_path)
    dataset = pydicom.dcmread(seg(tmp_path / "seg", images, kind="FRACTIONAL"))
    dataset.PixelData = bytes(min(byte, 1) for byte in dataset.PixelData)
    np.testing.assert_array_equal(load_mask(save(dataset, tmp_path / "seg"), like=scan).array.T, LABELS)


def test_binary_frames_that_are_each_padded_to_a_byte(tmp_path):
    scan, images = scan_in(tmp_path)
    dataset = pydicom.dcmread(seg(tmp_path / "seg", images, omit_empty_frames=False))
    dataset.PixelData = b"".join(np.packbits(frame, bitorder="little").tobytes() for frame in dataset.pixel_array)
    np.testing.assert_array_equal(load_mask(save(dataset, tmp_path / "seg"), like=scan).array.T, LABELS)


def test_interpolated_outlines_are_filled_and_gall_bladder_is_one_word(tmp_path):
    scan, _ = scan_in(tmp_path)
    path = rtstruct(tmp_path / "mask", scan, {"Gall Bladder": [(k, box(2, 3, 6, 9)) for k in (2, 3, 4)]})
    drawn, dataset = organ_masks(path, ["gallbladder"], own_grid(scan)), pydicom.dcmread(path)
    dataset.ROIContourSequence[0].ContourSequence[1].ContourGeometricType = "INTERPOLATED_PLANAR"
    assert drawn[0, 3].any()
    np.testing.assert_array_equal(organ_masks(save(dataset, path), ["gallbladder"], own_grid(scan)), drawn)
