import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.errors import ReportError
from ctvlp.reports import MAX_REPORT_LENGTH, has_sided_anatomy, parse_report, split_sentences, swap_sides

PIECES = (
    'No not nodule effusion heart thyroid or and but with the in is mild 4mm 1.5 left Right RUL Dr. . , ; : ? ( ) • " -'
)
texts = st.one_of(
    st.text(max_size=200),
    st.lists(st.sampled_from([*PIECES.split(), "\n", "\n\n", "HISTORY:", "Findings:", "seen"]), max_size=60).map(
        " ".join
    ),
)

REPORT = """EXAM: CT chest without contrast
CLINICAL HISTORY: Emphysema. Follow-up of a 3 cm nodule.
COMPARISON: None.

FINDINGS:
Lungs and pleura: Small left effusion. Nothing else of note.
Heart: Mild cardiomegaly.
Vessels: The aorta is calcified.
Upper abdomen: A 9 mm nodule. The liver is normal.

IMPRESSION:
1. Effusion, discussed with Dr. Who.
2. Hiatal hernia.

RECOMMENDATION: Consider a scan for bronchiectasis.
"""


def present(text):
    return {name for name, finding in parse_report(text).findings.items() if finding.present}


@pytest.mark.parametrize("text", [REPORT, REPORT.replace("\n", "\r\n"), REPORT.replace("\n", " "), REPORT.upper()])
def test_a_headed_report_in_any_layout(text):
    report = parse_report(text)
    assert list(report.sections) == ["technique", "history", "comparison", "findings", "impression", "recommendation"]
    assert report.sections["comparison"].lower() == "none."
    assert present(text) == {"Pleural effusion", "Cardiomegaly", "Arterial wall calcification", "Hiatal hernia"}


def test_each_organ_gets_its_sentences():
    assert parse_report(REPORT).organs == {
        "lung": "Lungs and pleura: Small left effusion. Nothing else of note. 1. Effusion, discussed with Dr. Who.",
        "heart": "Heart: Mild cardiomegaly.",
        "esophagus": "2. Hiatal hernia.",
        "aorta": "Vessels: The aorta is calcified.",
    }
    assert parse_report("The lungs are clear.").organs["heart"] == ""
    others = parse_report("A hepatic cyst. The uterus is small.", organs=["liver", "uterus"]).organs
    assert others == {"liver": "A hepatic cyst.", "uterus": "The uterus is small."}


@pytest.mark.parametrize(
    "text",
    [
        "Indication: emphysema. There is a nodule.",
        "Indication: cough. Known emphysema.\nThere is a nodule.",
        "History:\nCough.\nEmphysema.\n\nThere is a nodule.\n\nImpression: As above.",
        "History: emphysema.\nLungs: a nodule.",
        "HISTORY\nEmphysema\nFINDINGS\nA nodule",
        "**History:** emphysema\n**Findings:** a nodule",
        "## History\nEmphysema\n## Findings\nA nodule",
        "History - emphysema\nFindings - a nodule",
        "CT CHEST WITH CONTRAST: A nodule.",
        "Impression: 1. Cough. Recommendation: test for emphysema.\n2. A nodule.",
    ],
)
def test_context_is_set_aside_and_the_description_is_not(text):
    assert present(text) == {"Lung nodule"}
    assert "mphysema" not in " ".join(parse_report(text).sentences)


@pytest.mark.parametrize(
    "sentences",
    [
        ["A 1.5 cm nodule was shown to Dr. J. Who at 3 p.m. today.", "It is new."],
        ["It measures approx. 4 mm.", "No effusion, e.g. on image no. 12."],
        ["1. Nodule.", "2. Effusion (empyema? blood?) on the left.", "Is it new?", "Yes."],
        ["• Nodule", "• Effusion"],
    ],
)
@pytest.mark.parametrize("gap", [" ", "\n"])
def test_sentences(sentences, gap):
    assert split_sentences(gap.join(sentences)) == sentences


def test_sentences_without_a_space_or_a_stop():
    assert split_sentences("No effusion.There is a nodule") == ["No effusion.", "There is a nodule"]
    assert split_sentences("No effusion\nNodule on the left") == ["No effusion", "Nodule on the left"]


@given(texts)
def test_splitting_loses_no_text(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


@given(texts)
def test_any_text_gives_a_consistent_report(text):
    report = parse_report(text, ["Lung nodule", "Pleural effusion", "Cardiomegaly", "mild thyroid"])
    assert set("".join(report.sentences)) <= {*text, " ", "\n"} or "&" in text
    for finding in report.findings.values():
        assert finding.uncertain <= finding.present <= finding.mentioned
        assert (finding.burden > 0) == finding.present
        assert (finding.confidence > 0) == bool(finding.evidence) == finding.mentioned


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Not given.",
        "The file could not be exported.",
        "Kein Pleuraerguss. Aorta normal.",
        "Pas de nodule pulmonaire.",
        "No se observa derrame pleural. Aorta normal.",
        "Trakea ve her iki ana bronş normal.",
        "Aorta normalnej szerokości, płuca prawidłowo powietrzne, serce niepowiększone, wątroba jednorodna.",
        "未见胸腔积液。",
        "HISTORY: emphysema.",
    ],
)
def test_what_is_not_understood_is_flagged(text):
    report = parse_report(text)
    assert not report.recognised
    assert not any(finding.mentioned for finding in report.findings.values())


@pytest.mark.parametrize(
    "text", ["Normal study.", "No acute abnormality.", "The lungs are clear.", "Emphysema", "De novo nodule."]
)
def test_short_english_reports_are_recognised(text):
    assert parse_report(text).recognised


def test_a_foreign_name_does_not_make_a_report_foreign():
    text = "Lungs clear. Heart normal. Small left effusion. Bones intact. Liver normal. No ascites. No free air. "
    assert present(text + "Findings called, 9 pm, Dr. de Vries.") == {"Pleural effusion"}


def test_an_overlong_report_is_refused():
    assert parse_report("x" * MAX_REPORT_LENGTH).sentences
    with pytest.raises(ReportError, match="100,001 characters, above the limit of 100,000"):
        parse_report("x" * (MAX_REPORT_LENGTH + 1))


@pytest.mark.parametrize("unit", ["no nodule, ", "mild lung nodule 4 mm ", "History: a ", "Nodule.\n", "( heart "])
def test_the_calls_made_grow_in_step_with_the_text(unit):
    def calls(repeats):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            parse_report(unit * repeats)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(600) < 5 * calls(150)


def test_sides_are_swapped_in_their_own_case():
    text = "Left-sided effusion, RIGHT nodule in the RUL; upright, bright cleft."
    assert swap_sides(text) == "Right-sided effusion, LEFT nodule in the LUL; upright, bright cleft."


@given(texts)
def test_swapping_twice_changes_nothing(text):
    assert swap_sides(swap_sides(text)).lower() == text.lower()


def test_anatomy_that_a_mirror_would_contradict():
    assert all(map(has_sided_anatomy, ["Right middle lobe", "lingular scar", "RML nodule", "Large left atrium"]))
    assert not any(map(has_sided_anatomy, ["Left lower lobe nodule", "Right effusion", "bilateral, ladder-like"]))
