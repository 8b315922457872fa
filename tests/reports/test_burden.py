from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.reports import parse_report

EFFUSION, NODULE = "Pleural effusion", "Lung nodule"


def read(text, name=NODULE):
    return parse_report(text, [name]).findings[name]


@pytest.mark.parametrize(
    ("name", "template", "rising"),
    [
        (
            EFFUSION,
            "{} pleural effusion.",
            ["No", "Trace", "Small", "Small-to-moderate", "Moderate", "Large", "Massive"],
        ),
        (EFFUSION, "The effusion is {}.", ["minimal", "small", "moderate", "moderate to large", "large"]),
        (EFFUSION, "An effusion of {}.", ["50 ml", "300 cc", "1,200 mL", "2 litres"]),
        (NODULE, "A nodule of {} is seen.", ["4 mm", "0.6cm", "1.2 cm", "13x9 mm", "1 inch", "3 centimetres"]),
        (NODULE, "{} in the lung.", ["One nodule", "A few nodules", "Multiple nodules", "Innumerable nodules"]),
        (NODULE, "{} of 4 mm.", ["A nodule", "Two nodules", "Several nodules", "Numerous nodules"]),
        ("Consolidation", "{} consolidation.", ["Focal", "Patchy", "Multifocal", "Diffuse"]),
        ("Spiculation", "A 9 mm nodule. There is {} spiculation.", ["mild", "moderate", "marked"]),
        ("Cardiomegaly", "The heart is {} enlarged.", ["mildly", "moderately", "severely"]),
        ("Rib fracture", "{} rib fractures.", ["Two", "Multiple"]),
        (EFFUSION, "{} small effusion.", ["Improving", "Stable", "Increasing"]),
    ],
)
def test_burden_rises_as_a_radiologist_would_have_it(name, template, rising):
    burdens = [read(template.format(words), name).burden for words in rising]
    assert all(low < high for low, high in pairwise(burdens)), burdens


@pytest.mark.parametrize(
    "text",
    [
        "A 1.2-cm nodule.",
        "A nodule of 1,2 cm.",
        "Nodule, 8 × 12 mm.",
        "Nodule, 8mmx12mm.",
        "A nodule is seen. It measures 12 millimeters.",
        "A nodule measures 12 mm, previously 30 mm.",
        "The nodule has decreased from 30 mm to 12 mm.",
        "A 12 mm nodule (30 mm on the prior study).",
        "A 12 mm nodule 4 cm above the diaphragm.",
        "A 12 mm nodule and a 5 cm mass.",
        "A 12 mm nodule is seen and the aorta measures 4 cm.",
        "A 12 mm nodule in an area of severe emphysema.",
        "A 12 mm lung nodule. A 3 cm thyroid nodule.",
        "A 12 mm nodule. No large nodule.",
        "Findings: A 12 mm nodule. Impression: Lung nodule.",
        "History: 4 cm nodule. Findings: A 12 mm nodule.",
    ],
)
def test_a_finding_takes_its_own_present_size_and_no_other(text):
    assert read(text).burden == read("A 12 mm nodule.").burden


def test_each_finding_in_a_sentence_takes_its_own_grade():
    findings = parse_report("Trace pericardial effusion and small left and large right pleural effusions.").findings
    assert findings["Pericardial effusion"].burden == read("Trace effusion.", EFFUSION).burden
    assert findings[EFFUSION].burden == read("Large effusion.", EFFUSION).burden


@pytest.mark.parametrize(
    ("text", "size", "severity"),
    [
        ("A small effusion of 1.2 cm, and a large nodule.", 12, "mild"),
        ("Trace left effusion. Moderate right effusion.", None, "moderate"),
        ("Extensive effusion.", None, "severe"),
        ("An effusion. A 4 mm nodule.", None, ""),
        ("No large effusion.", None, ""),
    ],
)
def test_a_finding_gives_its_size_and_severity(text, size, severity):
    assert (read(text, EFFUSION).size, read(text, EFFUSION).severity) == (size, severity)


def test_a_later_size_does_not_leak_into_the_next_report():
    assert read("A nodule is seen. It measures 3 cm.").burden > read("A nodule is seen.").burden == 2.0


def test_confidence_falls_with_doubt_and_rises_with_detail():
    texts = ["Clear lungs.", "Possible nodule.", "Probable nodule.", "A nodule.", "A 9 mm nodule."]
    assert [read(text).confidence for text in texts] == [0, 0.25, 0.75, 1.0, 1.5]


@given(st.integers(1, 300), st.integers(1, 50))
def test_burden_follows_size_whatever_the_unit(size, more):
    burden = read(f"A {size} mm nodule.").burden
    assert 0 < burden == pytest.approx(read(f"A {size / 10} cm nodule.").burden, abs=1e-3)
    assert burden < read(f"A {size + more} mm nodule.").burden


@pytest.mark.parametrize(
    ("finding", "less", "more"),
    [
        ("Cardiomegaly", "Mild cardiomegaly, measuring 150 mm across.", "Severe cardiomegaly."),
        ("Pleural effusion", "A small pleural effusion, 2 cm deep.", "Moderate pleural effusion."),
    ],
)
def test_a_size_counts_against_what_is_typical_of_its_finding(finding, less, more):
    assert 0 < parse_report(less).findings[finding].burden < parse_report(more).findings[finding].burden
