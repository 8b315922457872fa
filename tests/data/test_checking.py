import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from ctvlp.data import check_studies
from ctvlp.data.checks.checking import GAP, TILE
from tests.data.builders import affine, hounsfield, processor, save, scan, table

SIZE = "--set", "processor.size={depth: 8, height: 8, width: 8}", "--workers", 1


@pytest.fixture
def clean(tmp_path):
    labels = [("train", 1), ("train", 0), ("train", 0), ("train", ""), ("test", 1), ("test", 0)]
    rows = [[scan(tmp_path / f"{n}.nii", n).name, "Clear.", n // 2, n, *label] for n, label in enumerate(labels)]
    (tmp_path / "m.json").write_text('{"findings": ["[b]Mass"]}')
    return table(tmp_path / "m.csv", "volume,report,patient,study,split,[b]Mass", *rows)


def test_a_clean_manifest_passes_with_its_counts(cli, clean):
    ran = cli("check", clean, *SIZE, "--json")
    assert (ran.code, ran.json["ok"], ran.json["problems"]) == (0, True, [])
    counts = {"present": 1, "absent": 2, "unknown": 1, "prevalence": 1 / 3}
    sizes = {"rows": 4, "studies": 4, "patients": 2}
    assert ran.json["splits"]["train"] == {**sizes, "findings": {"[b]Mass": counts}, "classes": {}}
    shown = cli("check", clean, *SIZE).stdout
    assert "[b]Mass" in shown and "33.3% (1/3)" in shown


def test_every_problem_is_listed_in_one_pass(cli, tmp_path):
    for name, seed in [("a", 0), ("b", 1), ("c", 2), ("d", 3), ("twin", 1)]:
        scan(tmp_path / f"{name}.nii", seed)
    nib.as_closest_canonical(nib.load(tmp_path / "a.nii")).slicer[::-1].to_filename(tmp_path / "turned.nii.gz")
    scan(tmp_path / "thick.nii", 4, spacing=(0.8, 0.9, 25))
    save(tmp_path / "unit.nii", (hounsfield(5) + 1000).astype(np.float32) / 1400)
    save(tmp_path / "air.nii", hounsfield(6) // 10 - 1100)
    save(tmp_path / "far.nii", np.ones((4, 4, 4), np.uint8), origin=(900, 0, 0))
    rows = [
        "a.nii,Clear.,1,train,,0",
        "b.nii,Not given.,2,train,,0",
        "twin.nii,Clear.,3,train,,0",
        "c.nii,Mass.,1,test,,1",
        "d.nii,Clear.,4,test,far.nii,0",
        "turned.nii.gz,Clear.,5,test,,0",
        "thick.nii,Clear.,4,test,,1",
        "unit.nii,Clear.,7,test,,x",
        "gone.nii,Clear.,8,test,,0",
        "air.nii,Clear.,9,holdout,,0",
    ]
    manifest = table(
        tmp_path / "m.csv", "volume,report,patient,split,segmentation,Mass", *(row.split(",") for row in rows)
    )
    ran = cli("check", manifest, *SIZE, "--finding", "Mass", "--json", "--sheet", tmp_path / "sheet.png")
    found = [
        (one["severity"], one["kind"], " ".join(one["items"]).replace(f"{tmp_path}/", ""))
        for one in ran.json["problems"]
    ]
    assert ran.code == 2 and (tmp_path / "sheet.png").exists()
    assert sorted(found) == [
        ("error", "bad-mask", "d.nii"),
        ("error", "bad-scan", "gone.nii"),
        ("error", "bad-scan", "unit.nii"),
        ("error", "blank-scan", "air.nii"),
        ("error", "duplicate-leak", "a.nii = turned.nii.gz (train and test)"),
        ("error", "patient-leak", "1 (train and test)"),
        ("error", "stray-value", "'x' in row 8"),
        ("error", "unknown-split", "'holdout' in row 10"),
        ("warning", "duplicate", "b.nii = twin.nii"),
        ("warning", "empty-report", "b.nii"),
        ("warning", "odd-spacing", "thick.nii (0.8 × 0.9 × 25 mm)"),
        ("warning", "one-class", "Mass (never present in train)"),
        ("warning", "study-labels", "Mass in 4#1"),
    ]


def test_a_long_list_is_shown_whole(cli, tmp_path):
    rows = [[f"{patient}{split}", f"p{patient}", split] for patient in range(9) for split in ("train", "test")]
    ran = cli("check", table(tmp_path / "m.csv", "volume,patient,split", *rows), *SIZE)
    assert ran.code == 2 and all(f"p{patient} (train and test)" in ran.stdout for patient in range(9))


def test_an_unreadable_table_is_a_listed_error(cli, tmp_path):
    ran = cli("check", tmp_path / "none.csv", "--json")
    assert (ran.code, [one["kind"] for one in ran.json["problems"]]) == (2, ["unreadable-table"])


def test_a_sheet_is_not_overwritten_unasked(cli, clean, tmp_path):
    (tmp_path / "sheet.png").write_text("mine")
    ran = cli("check", clean, "--sheet", tmp_path / "sheet.png")
    assert ran.code == 2 and "already exists" in ran.stderr and (tmp_path / "sheet.png").read_text() == "mine"


@pytest.mark.parametrize("flipped", [False, True])
def test_the_sheet_shows_right_on_the_left_and_front_and_head_on_top(tmp_path, flipped):
    values = np.full((20, 20, 20), -1000, np.int16)
    values[7:, 7:, 7:] = 1000  # towards the patient's right, front and head
    image = nib.Nifti1Image(values, affine((1, 1, 1)))
    (image.slicer[::-1, ::-1, ::-1] if flipped else image).to_filename(tmp_path / "a.nii")
    check_studies(table(tmp_path / "m.csv", "volume", ["a.nii"]), processor(16), sheet=tmp_path / "sheet.png")
    picture = np.asarray(Image.open(tmp_path / "sheet.png").convert("L"))[GAP:, GAP:]
    for view in range(3):
        corners = picture[np.ix_([30, TILE - 30], [view * TILE + 30, (view + 1) * TILE - 30])]
        assert corners.tolist() == [[255, 0], [0, 0]]


def test_one_real_scan_in_two_formats_is_found_across_splits(tmp_path, real_data):
    rows = [real_data / "scans/chest_64.nrrd", 1, "train"], [real_data / "scans/chest_64_dicom", 2, "test"]
    report = check_studies(table(tmp_path / "m.csv", "volume,patient,split", *rows), processor(32))
    assert [found.kind for found in report.problems if found.severity == "error"] == ["duplicate-leak"]
