import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.demo.cohort import make_phantom
from ctvlp.demo.findings import FINDINGS, Lesion
from ctvlp.demo.reports import write_report
from ctvlp.reports import CT_RATE_FINDINGS, Vocabulary, parse_report

HELD_OUT = "demonstrate|free of|evidence|positive for|negative for|confirmed|ruled out"


@pytest.fixture(scope="module")
def cases():
    """The truth, the report and its reading, for several wordings of each phantom."""
    rng = np.random.default_rng(0)
    truths = [make_phantom(rng).lesions for _ in range(150)]
    reports = [(lesions, write_report(lesions, rng)) for lesions in truths for _ in range(4)]
    return [(lesions, text, parse_report(text).findings) for lesions, text in reports]


def test_the_findings_are_ct_rates_and_cover_every_organ():
    assert len(set(FINDINGS) & set(CT_RATE_FINDINGS)) == len(FINDINGS) >= 8
    assert set(map(Vocabulary.default().organ_of, FINDINGS)) == {"lung", "heart", "aorta", "esophagus"}


def test_the_parser_recovers_the_true_labels(cases):
    for lesions, text, read in cases:
        assert {name for name, finding in read.items() if finding.present or finding.uncertain} == set(lesions), text
        # To the parser, "suspected" is likely rather than uncertain.
        assert sum(finding.uncertain for finding in read.values()) == len(re.findall("Possible|may be", text)), text


@pytest.mark.parametrize("name", FINDINGS)
def test_the_parser_recovers_the_order_of_grades(cases, name):
    burdens = {0: [], 1: [], 2: [], 3: []}
    for lesions, _, read in cases:
        burdens[lesions[name].grade if name in lesions else 0].append(read[name].burden)
    none, mild, moderate, severe = map(np.mean, burdens.values())
    assert 0 == none < mild < moderate < severe


def test_reports_vary_but_avoid_the_held_out_wordings(cases):
    texts = [text for _, text, _ in cases]
    assert len(set(texts)) > 0.98 * len(texts)
    everything = " ".join(texts)
    assert not re.search(HELD_OUT, everything, re.IGNORECASE)
    for wording in "There is no ", "is not present", "was not detected", " mm", " cm", "suspected", "FINDINGS:":
        assert wording in everything
    mentioned = [read[name].mentioned for lesions, _, read in cases for name in FINDINGS if name not in lesions]
    assert 0.55 < np.mean(mentioned) < 0.75


@given(
    st.integers(0, 2**32), st.sampled_from(["Pleural effusion", "Consolidation"]), st.sampled_from(["left", "right"])
)
def test_sides_and_sizes_are_the_lesions_own(seed, name, side):
    text = write_report({name: Lesion(2, 43.2, side)}, np.random.default_rng(seed))
    assert set(re.findall("left|right|bilateral|both", text.lower())) <= {side}
    assert set(re.findall(r"[\d.]+ [cm]m", text)) <= {"43 mm", "4.3 cm"}
