"""What a model learns from a report. The texts are made up, and model-labelled."""

import csv
import random

import pytest

from ctvlp.reports import Vocabulary, descriptive_text, parse_report

REWRITTEN = {
    "New large left pleural effusion.": "Large left pleural effusion.",
    "Stable 5 mm nodule in the right upper lobe.": "5 mm nodule in the right upper lobe.",
    "There is a new 6 mm nodule, not seen on the prior study.": "There is a 6 mm nodule.",
    "The effusion is unchanged.": "The effusion is present.",
    "The effusions have decreased since the CT of 3/4/2021.": "The effusions are present.",
    "Compared with the previous chest CT, the opacity is larger.": "The opacity is present.",
    "The nodule measures 9 mm, previously 6 mm.": "The nodule measures 9 mm.",
    "7 mm lingular nodule, up from 4 mm.": "7 mm lingular nodule.",
    "A 12 mm nodule (8 mm on the prior study) abuts the pleura.": "A 12 mm nodule abuts the pleura.",
    "The nodule has increased from 4 mm to 7 mm.": "The nodule measures 7 mm.",
    "The previously described consolidation has resolved.": "No consolidation.",
    "Interval resolution of the left pneumothorax.": "No left pneumothorax.",
    "Pneumothorax has resolved but effusion persists.": "Pneumothorax is not seen but effusion is present.",
    "Near complete resolution of the right effusion.": "The right effusion.",
    "The effusion has partially resolved.": "The effusion is present.",
    "The effusion has partly resolved.": "The effusion is present.",
    "Atelectasis is no longer seen.": "Atelectasis is not seen.",
    "Interval increase in size of the left effusion.": "The left effusion.",
    "No significant change in the 1.2 cm nodule.": "The 1.2 cm nodule.",
    "Emphysema is again noted.": "Emphysema is noted.",
    "Mild cardiomegaly, stable.": "Mild cardiomegaly.",
    "Stable gallstones and worsening ascites.": "Gallstones and ascites.",
    "Unchanged 4 mm nodule, no new nodules.": "4 mm nodule.",
    "Degenerative changes are stable.": "Degenerative changes are present.",
    "NEW SMALL EFFUSION.": "SMALL EFFUSION.",
    "Large pneumothorax, discussed with Dr. Quill at 3 pm.": "Large pneumothorax.",
    "Dr. Quill was notified of the large pneumothorax.": "The large pneumothorax.",
    "Mrs. Zelda Quill has a small hiatal hernia.": "Small hiatal hernia.",
}
DROPPED = [
    "No significant interval change.",
    "No new nodules.",
    "The mediastinal contours are stable.",
    "Comparison is made with the CT of 1/2/2019.",
    "In the previous examination of the patient, it was 7 mm.",
    "Electronically signed by John A. Quill on 01/02/2020 14:22.",
    "I have personally reviewed the images.",
]
KEPT = [
    "The right lung is smaller compared to the left.",
    "Changes of prior sternotomy are seen.",
    "Heart size increased.",
    "Increased interstitial markings.",
    "The thyroid is increased in size.",
    "No degenerative change.",
    "A persistent left superior vena cava is seen.",
    "High resolution images show no fibrosis.",
    "The mass has a volume of 2000 ml.",
    "Cholelithiasis.",
]
HEADERS = [
    "Patient: QUILL, ZELDA\nMRN: 00912345\nDOB: 02/03/1951\n",
    "Name: Zelda Quill   Hospital No: 912345   Date of birth: 3 Feb 1951\n",
    "Zelda Quill 00912345 02/03/1951\n",
    "Patient name: Zelda Quill. MRN 00912345. ",
]
SIGNATURES = ["\nSigned by:\nJo Quill\nSt Quill Heart Hospital\n01/02/1951 14:22", "\n\nJo Quill, MD", "\n\nJo Quill"]


@pytest.mark.parametrize(("sentence", "expected"), [*REWRITTEN.items(), *((text, "") for text in DROPPED)])
def test_a_sentence_keeps_what_this_scan_shows(sentence, expected):
    text = descriptive_text(f"The trachea is patent. {sentence} The ribs are intact.")
    assert text == f"The trachea is patent. {expected} The ribs are intact.".replace("  ", " ")


@pytest.mark.parametrize("text", [*KEPT, "Findings: A nodule.\n\nImpression:\n1. Benign.\n", "Kleiner Pleuraerguss."])
def test_a_plain_report_is_left_as_it_is(text):
    assert descriptive_text(text) == text


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("signature", SIGNATURES)
def test_only_findings_and_impression_are_left(header, signature):
    context = "EXAM: CT chest\nHISTORY: Evaluate for effusion.\nTECHNIQUE: Helical.\nCOMPARISON: CT 1/2/2019.\n"
    body = "FINDINGS: Mild emphysema.\nIMPRESSION: Emphysema."
    assert descriptive_text(header + context + body + signature) == body
    assert descriptive_text(f"{header}There is mild emphysema.{signature}") == "There is mild emphysema."
    assert descriptive_text(header + "HISTORY: Cough." + signature) == ""


def test_the_labels_are_those_of_the_whole_report():
    rng, names = random.Random(0), [*Vocabulary.default().findings, "Gallstones", "Ascites"]
    pool = [*REWRITTEN, *DROPPED, *KEPT, "Small lymph nodes.", "No new lymphadenopathy.", "The thyroid is unchanged."]

    def labels(text):
        return [(found.present, found.uncertain) for found in parse_report(text, names, organs=()).findings.values()]

    for _ in range(150):
        body = rng.choice([" ", "\n"]).join(rng.sample(pool, 5))
        report = f"{rng.choice(HEADERS)}HISTORY: Bronchiectasis.\nFINDINGS: {body}{rng.choice(SIGNATURES)}"
        text = descriptive_text(report)
        assert labels(text) == labels(report), report
        assert descriptive_text(text) == text
        assert "quill" not in text.lower()


def test_lidc_reports_are_left_as_they_are(real_data):
    with (real_data / "lidc" / "manifest.csv").open() as file:
        reports = [row["report"] for row in csv.DictReader(file) if row["split"] == "train"]
    assert [descriptive_text(report) for report in reports] == reports
