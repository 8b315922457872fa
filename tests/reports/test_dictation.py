"""US dictation of the chest, abdomen and head, in any layout. The texts are made up, and model-labelled."""

import csv
import random
import textwrap
from pathlib import Path

import pytest

from ctvlp.errors import ReportError
from ctvlp.reports import CT_RATE_FINDINGS, MERLIN_FINDINGS, Vocabulary, parse_report, split_sentences

with Path(__file__).with_name("sentences.tsv").open(encoding="utf-8") as file:  # ¶ is a line break
    CASES = [(*row[:2], row[2].replace("¶", "\n")) for row in csv.reader(file, delimiter="\t")][1:]

CHEST = """CTA CHEST FOR PULMONARY EMBOLISM
CLINICAL CONCERN: Pneumonia, known emphysema.
TECHNIQUE: Helical images were obtained with tube current modulation.

FINDINGS:
Pulmonary arteries: Opacification is adequate for the detection of emboli. There are no filling defects.
Lungs and pleura: There is no focal air space consolidation, pleural effusion, or pneumothorax seen. A 7 mm nodule in \
the left upper lobe was not visible on the radiograph. Mild bibasilar atelectasis.
Heart and mediastinum: The heart is mildly enlarged. No pericardial effusion. No mediastinal or hilar lymphadenopathy.
Upper abdomen: The liver, spleen and adrenal glands are normal.

IMPRESSION: Left lung nodule. Follow-up is advised per the Fleischner guidelines."""
ABDOMEN = """EXAM: CT abdomen and pelvis with contrast
INDICATION: Rule out appendicitis.

FINDINGS:
Lower chest: Small left pleural effusion. The heart is normal in size.
Liver: Diffuse fatty infiltration. No focal lesion.
Gallbladder: Several small stones. No biliary ductal dilatation.
Spleen: Normal in size.
Kidneys: A 2 cm simple cyst on the left. No stones or hydronephrosis.
Bowel: No obstruction. The appendix is normal.
Peritoneum: There is no free fluid or free intraperitoneal air. Scattered small mesenteric lymph nodes.

IMPRESSION: Cholelithiasis without evidence of acute cholecystitis."""
HEAD = """HISTORY: Fall, evaluate for skull fracture.

FINDINGS: An acute subdural hematoma over the right convexity measures 9 mm, with 4 mm of leftward midline shift. \
There is no subarachnoid or intraventricular hemorrhage. No acute territorial infarct or hydrocephalus. \
The calvarium is intact. Right mastoid effusion."""
HEAD_FINDINGS = Vocabulary.default("head").default_findings
REPORTS = [
    (CHEST, (*CT_RATE_FINDINGS, "Pneumonia", "Pulmonary embolism"), {"Lung nodule", "Atelectasis", "Cardiomegaly"}),
    (ABDOMEN, MERLIN_FINDINGS, {"pleural_effusion", "hepatic_steatosis", "gallstones", "renal_cyst"}),
    (HEAD, HEAD_FINDINGS, {"Intracranial hemorrhage", "Subdural hemorrhage", "Midline shift"}),
]


def labels(text, names):
    found = parse_report(text, names).findings
    return {
        name: "uncertain" if f.uncertain else "present" if f.present else "absent" if f.covered or f.mentioned else ""
        for name, f in found.items()
    }


def relaid(text, rng):
    """The same words as an export might lay them out."""
    if mark := rng.choice([None, None, "- ", "• ", "{}. ", "{}) "]):
        head, colon, body = text.partition("FINDINGS:")
        items = (mark.format(number) + sentence for number, sentence in enumerate(split_sentences(body), 1))
        text = "\n".join([head + colon, *items])
    width = rng.randint(24, 120)
    lines = [piece for line in text.split("\n") for piece in textwrap.wrap(line, width) or [""]]
    text = rng.choice(["\n", "\r\n", "\r", "\n\n", "<br>", "\\.br\\"]).join(lines)
    return rng.choice([str, str.upper, str.lower, str.title])(text)


@pytest.mark.parametrize(("expected", "name", "text"), CASES)
def test_a_sentence_in_any_case(expected, name, text):
    for spelled in (text, text.upper(), text.lower()):
        assert (labels(spelled, [name])[name] or "absent") == expected


@pytest.mark.parametrize(("text", "names", "present"), REPORTS, ids=["chest", "abdomen", "head"])
def test_layout_never_changes_a_label(text, names, present):
    expected = {name: "present" if name in present else "absent" for name in names}
    assert labels(text, names) == expected
    rng = random.Random(0)
    for _ in range(150):
        variant = relaid(text, rng)
        assert labels(variant, names) == expected, variant


def test_no_wrapping_changes_what_a_sentence_says():
    for expected, name, text in CASES:
        for width in range(22, len(text) if "\n" not in text else 0, 7):
            wrapped = textwrap.fill(text, width, break_long_words=False)
            assert (labels(wrapped, [name])[name] or "absent") == expected, wrapped


@pytest.mark.parametrize("case", [str, str.upper, str.lower])
def test_lines_without_stops_stay_apart(case):
    text = case("No consolidation or pneumothorax\nPleural effusion on the left\nNo nodule\nEmphysema")
    assert {name for name, label in labels(text, None).items() if label == "present"} == {
        "Pleural effusion",
        "Emphysema",
    }


@pytest.mark.parametrize("asked", range(3))
@pytest.mark.parametrize("given", range(3))
def test_a_report_of_another_region_is_unknown_not_absent(given, asked):
    report = parse_report(REPORTS[given][0], REPORTS[asked][1])
    assert report.regions == (("chest", "abdomen", "head")[given],)
    assert report.recognised == (given == asked)
    assert all(found.covered == (given == asked) for found in report.findings.values() if not found.mentioned)


def test_names_of_several_regions_are_each_answered_where_the_report_covers_them():
    names = ["Bronchiectasis", "Splenomegaly", "Kidney stone", "Subdural hemorrhage", "Epidural hemorrhage"]
    assert list(labels(HEAD, names).values()) == ["", "", "", "present", "absent"]
    combined = "EXAM: CT chest, abdomen and pelvis.\nCHEST: The lungs are clear.\nABDOMEN: The spleen is enlarged."
    assert list(labels(combined, names).values()) == ["absent", "present", "absent", "", ""]
    assert labels(CHEST, ["Fracture"]) == {"Fracture": "absent"}


@pytest.mark.parametrize("region", ["abdomen", "head"])
def test_every_usual_finding_is_read_by_its_own_name(region):
    for name in Vocabulary.default(region).default_findings:
        assert labels(f"There is {name}.", [name]) == {name: "present"}
        assert labels(f"There is no {name}.", [name]) == {name: "absent"}
        assert Vocabulary.default().knows(name)


def test_merlins_names_are_the_abdomens():
    abdomen = Vocabulary.default("abdomen")
    assert set(map(abdomen.canonical, abdomen.default_findings)) == {
        *map(abdomen.canonical, MERLIN_FINDINGS),
        "Kidney stone",
    }


def test_abdominal_organs_sides_and_evidence():
    report = parse_report(ABDOMEN, MERLIN_FINDINGS, organs=["liver", "kidney"])
    assert report.organs["liver"] == "Liver: Diffuse fatty infiltration. No focal lesion."
    assert report.organs["kidney"] == "Kidneys: A 2 cm simple cyst on the left. No stones or hydronephrosis."
    cyst = report.findings["renal_cyst"]
    assert (cyst.side, cyst.evidence) == ("left", "Kidneys: A 2 cm simple cyst on the left.")
    found = parse_report("Right effusion and a nodule in the left lung. Bibasilar atelectasis.").findings
    assert [found[name].side for name in ("Pleural effusion", "Lung nodule", "Atelectasis")] == [
        "right",
        "left",
        "bilateral",
    ]


def test_a_users_words_go_with_them_to_another_region():
    own = Vocabulary.from_dict(
        {"extends": "default", "cues": {"negation_before": ["devoid of"]}, "findings": {"Gibbus": {"terms": ["hump"]}}}
    )
    assert own.for_region("head").default_findings == (*HEAD_FINDINGS, "Gibbus")
    found = parse_report("Devoid of ascites. A hump.", ["Ascites", "Gibbus"], own).findings
    assert [(each.mentioned, each.present) for each in found.values()] == [(True, False), (True, True)]
    with pytest.raises(ReportError, match="replaces the default"):
        Vocabulary.from_dict({"cues": {"negation_before": ["kein"]}}).for_region("head")
    with pytest.raises(ReportError, match="no vocabulary for the region 'knee'"):
        Vocabulary.default("knee")
