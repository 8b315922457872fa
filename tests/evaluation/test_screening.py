"""Which scans, patients and columns go into a figure."""

import json
import shutil

import pandas as pd
import pytest

import ctvlp
from ctvlp.data import read_manifest
from ctvlp.evaluation import evaluate
from ctvlp.evaluation.seen_patients import record_patients
from ctvlp.inference import Embedder
from ctvlp.tasks.reporting.predictor import ReportWriter
from tests import tiny
from tests.heads import tiny_reporter
from tests.inference.builders import nifti

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


def saved(kind, folder):
    kind.model().save_pretrained(folder)
    kind.processor().save_pretrained(folder)
    return folder


def cohort(folder, seeds, **columns):
    scans = [nifti(folder / f"{number}.nii", seed).name for number, seed in enumerate(seeds)]
    rows = {"volume": scans, "patient": [f"P{n:03}" for n in range(len(scans))], "split": "test"}
    rows["Emphysema"] = [number % 2 for number in range(len(scans))]
    table = pd.DataFrame(rows | columns)
    table.dropna(axis=1, how="all").to_csv(folder / "m.csv", index=False)
    return folder / "m.csv"


@pytest.fixture
def model(tmp_path):
    return saved(tiny, tmp_path / "model")


@pytest.fixture
def measure(model, tmp_path):
    def run(manifest, models=(model,), **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return evaluate(models, [manifest], tmp_path / "out", resamples=0, **options)[models[-1].name]

    return run


def test_unfit_scans_are_left_out_and_counted_unless_forced(measure, tmp_path):
    manifest, out = cohort(tmp_path / "a", [0, 1, 2, None]), tmp_path / "out"
    data = measure(manifest)["data"]
    assert (data["scans"], data["unfit_scans"], data["forced_scans"]) == (3, 1, 0)
    assert "1 of 4 scans are unfit" in (out / "report.html").read_text()
    assert "blank" in pd.read_csv(out / "left_out.csv").set_index("patient")["error"]["P003"]
    assert not any(path.stat().st_mode & 0o077 for path in (out / "report.html", out / "predictions.csv"))
    (tmp_path / "a/0.nii").write_text("unreadable")
    data = measure(manifest, force=True)["data"]
    assert (data["scans"], data["unfit_scans"], data["forced_scans"], data["skipped_scans"]) == (3, 0, 1, 1)
    assert pd.read_csv(out / "predictions.csv")["notes"].str.contains("blank", na=False).tolist() == [
        False,
        False,
        True,
    ]


def test_no_model_is_measured_on_the_patients_that_another_was_trained_on(measure, model, tmp_path):
    manifest, other = cohort(tmp_path / "a", range(6)), saved(tiny, tmp_path / "other")
    record_patients(model, ctvlp.load_studies(manifest)["test"].select([0, 1]))
    data = measure(manifest, (model, other))["data"]
    assert (data["scans"], data["trained_on_scans"]) == (4, 2)
    assert set(pd.read_csv(tmp_path / "out/predictions.csv")["patient"]) == {"P002", "P003", "P004", "P005"}
    asked = measure(manifest, split="all")
    assert (asked["data"]["scans"], asked["patients_seen_in_training"]) == (6, 2)
    assert "Trained on some of these patients" in (tmp_path / "out/report.html").read_text()
    record_patients(model, ctvlp.load_studies(manifest)["test"])
    with pytest.raises(ctvlp.InputError, match="no scan of the split 'test' is left"):
        measure(manifest)


@pytest.mark.parametrize(
    ("seeds", "prefix", "left_out"),
    [
        ([10, 11, 12, 13], "P00", 0),  # another cohort, numbered alike
        ([0, 11, 12, 13], "P00", 2),  # a moved scan shows that the numbering is the same
        ([10, 11, 12, 13], "MRN48151", 2),  # later scans, under record numbers
    ],
)
def test_an_id_counts_only_if_it_is_no_coincidence(measure, model, tmp_path, seeds, prefix, left_out):
    patients = [f"{prefix}{number}" for number in range(4)]
    record_patients(model, ctvlp.load_studies(cohort(tmp_path / "a", range(2), patient=patients[:2]))["test"])
    assert measure(cohort(tmp_path / "b", seeds, patient=patients))["data"]["trained_on_scans"] == left_out


def test_a_manifest_without_patients_is_measured_without_claiming_that_none_leaked(measure, model, tmp_path):
    record_patients(model, ctvlp.load_studies(cohort(tmp_path / "a", [9]))["test"])
    for columns, split in (({"patient": None}, "test"), ({"patient": None, "split": None}, "all")):
        found = measure(cohort(tmp_path / "b", range(4), **columns), split=split)
        assert (found["data"]["scans"], found["patients_seen_in_training"]) == (4, None)


def test_a_column_that_is_no_finding_is_measured_outside_the_macro(measure, tmp_path):
    found = measure(cohort(tmp_path / "a", range(6), Stat=[1, 1, 1, 0, 0, 0], Hepatomegaly=[1, 0, 0, 1, 1, 0]))
    known = {name: figures["auroc"] for name, figures in found["zero_shot"]["findings"].items()}
    stat = found["other_labels"]["findings"]["Stat"]["auroc"]
    assert list(known) == ["Emphysema", "Hepatomegaly"]
    assert found["zero_shot"]["findings"]["Hepatomegaly"]["notes"]  # never learned, and still in the macro
    assert found["zero_shot"]["macro"]["auroc"] == pytest.approx(sum(known.values()) / 2)
    assert found["other_labels"]["macro_all"]["auroc"] == pytest.approx((sum(known.values()) + stat) / 3)
    assert f"| Stat | 3 | 3 | {stat:.3f} |" in (tmp_path / "out/tables.md").read_text()


def test_scans_that_prepare_refused_are_counted(cli, measure, phantom_manifest, tmp_path):
    manifest = cohort(tmp_path / "a", range(4))
    (tmp_path / "a/0.nii").write_text("unreadable")
    cli(
        "prepare",
        "t3d",
        "--set",
        f"processor.size={tiny.SIZE}",
        "--preset",
        "small",
        "--data",
        manifest,
        "--out",
        tmp_path / "p",
        "--workers",
        1,
    )
    assert len(read_manifest(tmp_path / "p/manifest.csv")) == 3
    pd.DataFrame({"volume": ["1", "2", "3"], "Emphysema": 0.5}).assign(
        volume=read_manifest(tmp_path / "p/manifest.csv")["volume"]
    ).to_csv(tmp_path / "s.csv", index=False)
    found = evaluate([], [tmp_path / "p/manifest.csv"], tmp_path / "out", predictions=tmp_path / "s.csv", resamples=0)[
        "s"
    ]
    assert found["data"]["unprepared_scans"] == 1 and "refused by `ctvlp prepare`" in json.dumps(found["notes"])


def test_retrieval_encodes_what_describes_the_scan(measure, tmp_path, monkeypatch):
    encoded, texts = [], Embedder.texts
    monkeypatch.setattr(Embedder, "texts", lambda self, given: encoded.extend(given) or texts(self, given))
    reports = [f"HISTORY: Zebulon has a cough.\nFINDINGS: Emphysema of {size} cm." for size in range(3)]
    found = measure(cohort(tmp_path / "a", range(4), report=[*reports, "HISTORY: Cough."]))
    assert (found["retrieval"]["volumes"], "2 cm" in str(encoded), "Zebulon" in str(encoded)) == (3, True, False)


@pytest.mark.parametrize(
    ("draft", "f1"), [("Large left pleural effusion. Mild emphysema.", 1), ("Mild emphysema.", 2 / 3)]
)
def test_clinical_truth_comes_from_the_whole_report(measure, tmp_path, monkeypatch, draft, f1):
    monkeypatch.setattr(ReportWriter, "drafts", lambda _, scans, **__: [[{"generated_text": draft}] for _ in scans])
    monkeypatch.setattr(
        ctvlp.CTReporterProcessor, "target_text", lambda _, report: "Mild emphysema."
    )  # as stored ones do
    report = "New large left pleural effusion. Mild emphysema."
    manifest = cohort(tmp_path / "a", range(2), report=report, Emphysema=1, **{"Pleural effusion": 1})
    found = measure(manifest, (saved(tiny_reporter, tmp_path / "reporter"),))
    assert found["generation"]["clinical_f1"] == pytest.approx(f1)


@pytest.mark.parametrize("show_patients", [True, False])
def test_a_failed_run_leaves_no_draft_that_others_can_read(measure, tmp_path, monkeypatch, show_patients):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ctvlp.evaluation.run.measure_and_write", lambda *_: 1 / 0)
    manifest, reporter = (
        cohort(tmp_path / "a", range(2), report="Emphysema."),
        saved(tiny_reporter, tmp_path / "reporter"),
    )
    with pytest.raises(ZeroDivisionError):
        measure(manifest, (reporter,), show_patients=show_patients)
    modes = {path.stat().st_mode & 0o077 for path in (tmp_path / "cache").glob("evaluations/*/*")}
    assert modes == ({0} if show_patients else set())
