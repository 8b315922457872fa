"""One thing has one identity, however it is spelled, and a row keeps its split."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.data import check_studies, load_studies, read_manifest, write_manifest
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.columns import plain_id
from ctvlp.data.manifest.patients import loose_ids, seeded_splits, spelled_twice
from ctvlp.data.tables.io import read_table, write_table
from ctvlp.errors import InputWarning, ManifestError
from ctvlp.training.recipes import DataSettings
from ctvlp.training.studies import all_studies
from tests.data.builders import column, processor, scan, table

pytestmark = pytest.mark.filterwarnings("ignore:.*no patients are named")
SUFFIXES = [".csv", ".xlsx", ".parquet", ".jsonl"]


def splits(source, **options):
    data = load_studies(source, **options)
    return dict(zip(column(data, "volume"), column(data, "split"), strict=True))


def problems(*manifests):
    found = gather_studies(list(manifests), findings=None, require=(), thorough=True).problems
    return [(one.severity, one.kind, *one.items) for one in found]


def two_splits(path, first, second, name="patient"):
    write_table(pd.DataFrame({"volume": ["a", "b"], name: [first, second], "split": ["train", "test"]}), path)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("other", ["12.0", "12,00", " 12", "1.2e1", "1.2E+01", "12\xa0"])
def test_an_id_written_as_a_number_is_the_same_patient(tmp_path, other, suffix):
    assert problems(two_splits(tmp_path / f"m{suffix}", "12", other))[-1:] == [
        ("error", "patient-leak", "12 (train and test)")
    ]


@pytest.mark.parametrize(
    "ids", [("12", "012"), ("012", "12.0"), ("P-012", "p12"), ("1234", "1,234"), ("12", "'12"), ("é1", "e\u03011")]
)
def test_like_ids_in_two_splits_draw_a_warning(tmp_path, ids):
    expected = ("warning", "possible-patient-leak", f"{ids[0]} = {ids[1]} (train and test)")
    assert problems(two_splits(tmp_path / "m.csv", *ids)) == [expected]


@pytest.mark.parametrize("ids", [("1.1", "1.10"), ("12", "120"), ("1-12", "11-2"), ("12", "12.5"), ("100", "10")])
def test_unlike_ids_are_two_patients(tmp_path, ids):
    assert problems(two_splits(tmp_path / "m.csv", *ids)) == []


@given(st.integers(0, 10**15))
def test_every_way_of_printing_a_whole_number_is_one_id(number):
    printed = [f"{number}.0", f"{number:.3f}", f"{number:.16e}", f"{number:.16E}".replace(".", ",")]
    assert set(map(plain_id, printed)) == {str(number)}
    keys = loose_ids(pd.Series([*printed, f"00{number}", str(number + 1)]))
    assert keys.tolist() == [str(number)] * 5 + [str(number + 1)]


def test_a_study_has_one_identity_too(tmp_path):
    assert ("error", "patient-leak", "study 7 (train and test)") in problems(
        two_splits(tmp_path / "m.csv", "7", "7.0", "study")
    )
    rows = ["a", "12", "Clear.", "train"], ["b", "12.0", "Clear.", "train"]
    data = load_studies(table(tmp_path / "n.csv", "volume,patient,report,split", *rows))
    assert (column(data, "patient"), column(data, "study")) == (["12", "12"], ["12#1", "12#1"])


@pytest.mark.parametrize(("cohorts", "kind"), [((), "possible-patient-leak"), (("North", "north"), "patient-leak")])
def test_spellings_are_compared_across_manifests(tmp_path, cohorts, kind):
    first = table(tmp_path / "a.csv", "volume,patient,split,Site", ["a", "12.0", "train", "north"])
    pd.DataFrame({"volume": ["b"], "patient": [12], "split": "test", "site": "south"}).to_parquet(
        tmp_path / "b.parquet"
    )
    for name, cohort in zip("ab", cohorts, strict=False):
        (tmp_path / f"{name}.json").write_text(json.dumps({"cohort": cohort}))
    studies = gather_studies([first, tmp_path / "b.parquet"], findings=None, require=())
    assert [found.kind for found in studies.problems] == [kind]
    assert studies.table["Site"].to_pylist() == ["north", "south"]


def test_the_draw_never_changes():
    drawn = splits(pd.DataFrame({"volume": [f"/{n}" for n in range(50)], "patient": range(50)}))
    marks = {"test": "T", "validation": "V", "train": "."}
    assert "".join(marks[drawn[f"/{n}"]] for n in range(50)) == "...........T..........VTTV..T.TV...V..V.T...T.VTTV"


@pytest.mark.parametrize("forms", [("{}", "{}.0"), ("P-{}", "p0{}")])
def test_like_ids_are_drawn_together_but_for_a_stored_run(tmp_path, forms):
    ids = [form.format(number) for number in range(1, 41) for form in forms]
    manifest = table(tmp_path / "m.csv", "volume,patient", *enumerate(ids))
    drawn, stored = (gather_studies(manifest, findings=None, require=(), stored_run=old) for old in (False, True))
    first = seeded_splits(pd.Series(ids[::2]), 0)
    assert drawn.table["split"].to_pylist() == first.repeat(2).tolist() and not drawn.problems
    assert stored.table["split"].to_pylist() == seeded_splits(pd.Series(ids), 0).tolist()


@pytest.mark.parametrize("spelling", ["{n}.nii", "./{n}.nii", "../ds/{n}.nii", "{folder}/{n}.nii", "scans\\{n}.nii"])
def test_every_rewrite_keeps_the_splits(cli, tmp_path, spelling):
    rows = [[spelling.format(n=n, folder=tmp_path / "ds"), "Small effusion."] for n in range(60)]
    manifest = table(tmp_path / "ds/m.csv", "volume,report", *rows)
    manifest.with_suffix(".json").write_text('{"one_scan_per_patient": true}')
    before = splits(manifest)
    assert len(set(before.values())) == 3
    for out in ("other/dir/m.csv", "ds/beside.xlsx", "above.parquet"):
        assert cli("label", manifest, "--out", tmp_path / out).code == 0
        assert splits(tmp_path / out) == before
    write_manifest(read_manifest(manifest).iloc[::-2], tmp_path / "half.jsonl")
    assert splits(tmp_path / "half.jsonl").items() < before.items()
    assert splits(read_manifest(manifest)) == before


@pytest.mark.parametrize("heading", ["MRN", "PAT_MRN_ID", "Patient #", "Subject ID", "Medical Record No.", "person_id"])
def test_the_usual_headings_name_the_patient(tmp_path, heading):
    rows = [[f"{n}.nii", n // 3, ""] for n in range(150)]
    expected = splits(table(tmp_path / "a.csv", "volume,patient,note", *rows))
    assert splits(table(tmp_path / "b.csv", f"volume,{heading},patient", *rows)) == expected


@pytest.mark.parametrize("heading", ["Kennung", "study"])
def test_no_split_is_drawn_without_patients(tmp_path, heading):
    manifest = table(tmp_path / "m.csv", f"volume,{heading}", *([f"{n}.nii", f"k{n // 3}"] for n in range(90)))
    with pytest.raises(ManifestError, match=f"no patients are named.*'{heading}'.*one_scan_per_patient"):
        gather_studies(manifest, findings=None, require=()).splits()
    with pytest.warns(InputWarning, match="no split is drawn"):
        data = load_studies(manifest)
    assert data.num_rows == {"train": 90}
    write_manifest(read_manifest(manifest), tmp_path / "far/copy.csv")
    write_manifest(data["train"].to_pandas(), tmp_path / "loaded.csv")  # as a prepared folder's manifest is
    for source in (tmp_path / "far/copy.csv", tmp_path / "loaded.csv", data):
        with pytest.raises(ManifestError, match="no split is drawn"):
            gather_studies(source, findings=None, require=()).splits()


@pytest.mark.parametrize("nobody", ["", "N/A", "#REF!", "Anonymous"])
def test_a_row_without_a_patient_joins_no_split(tmp_path, nobody):
    manifest = table(tmp_path / "m.csv", "volume,patient,study", ["a", 1, "s"], ["b", "", "s"], ["c", nobody, "t"])
    with pytest.raises(ManifestError, match=r"some rows name no patient.*: row 3\."):
        gather_studies(manifest, findings=None, require=()).splits()
    with pytest.warns(InputWarning):
        assert load_studies(manifest).num_rows == {"train": 2, "unsplit": 1}


def test_a_stored_run_keeps_its_split_by_scan(tmp_path):
    names = [f"{n}.nii" for n in range(60)]
    by_scan = seeded_splits(pd.Series(names), 0).tolist()
    manifest = table(tmp_path / "m.csv", "volume,MRN", *([name, "7"] for name in names))
    assert gather_studies(manifest, findings=None, require=(), stored_run=True).table["split"].to_pylist() == by_scan
    table(manifest, "volume", *zip(names)).with_suffix(".json").write_text('{"one_scan_per_patient": true}')
    assert gather_studies(manifest, findings=None, require=()).table["split"].to_pylist() == by_scan


def test_a_split_column_is_added_only_where_a_row_would_move(tmp_path):
    frame = read_manifest(table(tmp_path / "m.csv", "volume", *([f"{n}.nii"] for n in range(30))))
    write_manifest(frame, tmp_path / "beside.csv")
    write_manifest(frame.assign(patient=range(30)), tmp_path / "far/named.csv")
    assert "split" not in {*read_table(tmp_path / "beside.csv"), *read_table(tmp_path / "far/named.csv")}


def test_check_and_training_share_one_split(cli, tmp_path):
    manifest = table(tmp_path / "m.csv", "volume,patient", *([f"{n}.nii", n] for n in range(100)))

    def sizes():
        ran = cli("check", manifest, "--json", "--workers", 1)
        shown = {name: counts["rows"] for name, counts in ran.json["splits"].items()}
        assert shown == all_studies([manifest], DataSettings(), ()).num_rows == load_studies(manifest).num_rows
        return shown

    plain = sizes()
    by_argument = splits(manifest, seed=1)
    (tmp_path / "m.json").write_text('{"split_seed": 1}')
    assert sizes() != plain
    write_manifest(read_manifest(manifest), tmp_path / "no-sidecar.csv")
    assert splits(manifest) == splits(tmp_path / "no-sidecar.csv") == by_argument
    with pytest.warns(InputWarning, match="not the seed 2"):
        load_studies(manifest, seed=2)


def test_check_refuses_a_class_in_two_spellings(tmp_path):
    rows = [[scan(tmp_path / f"{n}.nii", n), n, name] for n, name in enumerate(["Benign", "benign", "Malignant"])]
    report = check_studies(table(tmp_path / "m.csv", "volume,patient,class", *rows), processor(), workers=1)
    errors = [(found.kind, *found.items) for found in report.problems if found.severity == "error"]
    assert errors == [("class-spelling", "'Benign' and 'benign'")]
    assert len(spelled_twice(["Benign", "Benign.", "\uff22enign"])) == 2
    assert spelled_twice(["1", "-1", "1.0", "Stage 1", "stage_1", "11"]) == [("1", "1.0"), ("Stage 1", "stage_1")]


def test_a_sidecar_cannot_say_one_thing_twice(tmp_path):
    (tmp_path / "m.json").write_text('{"cohort": "a", "Cohort": "b"}')
    with pytest.raises(ManifestError, match="two keys for one name"):
        load_studies(table(tmp_path / "m.csv", "volume", ["a"]))
