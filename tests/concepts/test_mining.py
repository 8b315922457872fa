"""What the miner finds in reports, and what it then says of each."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp import InputError, mine_concepts
from ctvlp.demo.findings import FINDINGS, Lesion
from ctvlp.demo.reports import write_report
from ctvlp.reports import swap_sides
from ctvlp.reports.concepts import Concepts, Statement
from ctvlp.reports.concepts.concepts import ABSENT, PRESENT, UNKNOWN
from ctvlp.reports.concepts.lexicon import vocabulary

SENTENCES = [
    "There is cardiomegaly.",
    "The heart is enlarged.",
    "Small left pleural effusion.",
    "Large right pleural effusion is observed.",
    "Pericardial effusion.",
    "A 4 mm nodule in the right upper lobe.",
    "A 9 mm nodule in the lower lobe of the left lung.",
    "A 20 mm nodule in the left lower lobe. Its margin is sharp.",
    "There is a flurble in the liver.",
    "Ground-glass opacity.",
]
ALWAYS = "Chest CT with contrast. The trachea is patent. No pneumothorax. Degenerative changes. Signed by Dr Quillon."


@pytest.fixture(scope="module")
def concepts():
    reports = [f"{ALWAYS} {text} Image {number}." for text in SENTENCES for number in range(12)]
    return mine_concepts([*reports, *(f"{ALWAYS} Zebra fracture, image {number}." for number in range(9))])


def target(concepts, wording, report, qualifier=""):
    (at,) = [at for at, concept in enumerate(concepts) if wording in concept.wordings]
    return concepts.read(report).target(Statement(at, qualifier))


def test_it_finds_whole_phrases_and_no_empty_ones(concepts):
    assert {concept.name for concept in concepts if concept.is_taught} == {
        *("cardiomegaly", "pleural effusion", "pericardial effusion", "nodule"),
        *("sharp margin", "flurble", "ground glass opacity"),
    }
    assert [concept.name for concept in concepts if not concept.is_taught] == ["degenerative change"]


def test_it_knows_no_finding():
    assert vocabulary().findings == ()


@pytest.mark.parametrize(
    ("wording", "report", "expected"),
    [
        ("enlarged heart", "Mild cardiomegaly.", PRESENT),
        ("cardiomegaly", "Heart size is increased.", PRESENT),
        ("cardiomegaly", "Cardiac enlargement is noted.", PRESENT),
        ("cardiomegaly", "The heart is not enlarged.", ABSENT),
        ("cardiomegaly", "The liver is enlarged.", ABSENT),
        ("cardiomegaly", "Possible cardiomegaly.", UNKNOWN),
        ("cardiomegaly", "HISTORY: Cardiomegaly.\nFINDINGS: The lungs are clear.", ABSENT),
        ("pleural effusion", "No nodule, pleural effusion or pneumothorax.", ABSENT),
        ("pleural effusion", "Pleural effusion: none.", ABSENT),
        ("pleural effusion", "No evidence of:\n- nodule\n- pleural effusion", ABSENT),
        ("pleural effusion", "No pneumothorax, small left pleural effusion.", PRESENT),
        ("pleural effusion", "Pericardial effusion.", ABSENT),
        ("pleural effusion", "Bilateral effusions.", UNKNOWN),
        ("pleural effusion", "Fluid in the right pleural space.", PRESENT),
        ("pleural effusion", "Kein Nachweis von einem Erguss und keine Knoten.", UNKNOWN),
        ("nodule", "A non-calcified nodule.", PRESENT),
        ("sharp margin", "A nodule with a non-sharp margin.", ABSENT),
        ("nodule", "A part-solid nodule.", PRESENT),
        ("nodule", "Nodules were not detected.", ABSENT),
        ("sharp margin", "A nodule. Its border is sharp.", PRESENT),
        ("sharp margin", "A nodule. Its border is not sharp.", ABSENT),
        ("sharp margin", "A nodule. Its border is fairly sharp.", UNKNOWN),
    ],
)
def test_what_a_report_says(concepts, wording, report, expected):
    assert target(concepts, wording, report) == expected


@pytest.mark.parametrize(
    ("wording", "qualifier", "report", "expected"),
    [
        ("pleural effusion", "left", "Left pleural effusion.", PRESENT),
        ("pleural effusion", "left", "Bilateral pleural effusions.", PRESENT),
        ("pleural effusion", "left", "Right pleural effusion and a nodule in the left lung.", ABSENT),
        ("pleural effusion", "left", "Pleural effusion.", UNKNOWN),
        ("pleural effusion", "left", "No left pleural effusion. Right pleural effusion.", ABSENT),
        ("pleural effusion", "large", "Severe pleural effusion and a small nodule.", PRESENT),
        ("pleural effusion", "large", "Small pleural effusion and a large nodule.", ABSENT),
        ("nodule", "right upper lobe", "Nodule in the RUL.", PRESENT),
        ("nodule", "right upper lobe", "Nodule in the right lung lower lobe.", ABSENT),
        ("nodule", "right upper lobe", "Nodule in the left lung.", ABSENT),
        ("nodule", "right upper lobe", "Nodule in the right lung.", UNKNOWN),
        ("nodule", "large", "A nodule measuring 2.5 cm.", PRESENT),
        ("nodule", "large", "A nodule measuring 3 mm.", ABSENT),
    ],
)
def test_side_lobe_and_size_stay_with_their_finding(concepts, wording, qualifier, report, expected):
    assert qualifier in next(concept for concept in concepts if wording in concept.wordings).qualifiers
    assert target(concepts, wording, report, qualifier) == expected


@pytest.mark.parametrize(
    ("label", "is_supported"),
    [
        *(
            (label, True)
            for label in ("Enlarged heart", "PLEURAL_EFFUSIONS", "Left pleural effusion", "A sharp border")
        ),
        *((label, True) for label in ("Lung nodule", "Hepatic flurble", "Nodule in the right upper lobe")),
        *((label, False) for label in ("Banana", "Thyroid nodule", "Enlarged liver", "Pleural banana", "香蕉", "?")),
        *((label, False) for label in ("No pleural effusion", "Without cardiomegaly", "Nodule absent", "New nodule")),
        *((label, False) for label in ("Pneumothorax", "Degenerative changes", "Left cardiomegaly", "Zebra fracture")),
    ],
)
def test_support(concepts, label, is_supported):
    assert concepts.supports(label) == is_supported


def test_a_phrase_needs_many_patients_and_not_many_reports():
    reports = [f"Glorp, image {number}." for number in range(30)] + [f"Clear {number}." for number in range(30)]
    assert [concept.name for concept in mine_concepts(reports, range(60))] == ["glorp"]
    assert not mine_concepts(reports, [number % 9 for number in range(60)])
    assert not mine_concepts(["Glorp."] * 30 + reports[30:], range(60))  # copies of one report


@pytest.mark.parametrize("has_ids", [True, False])
def test_copies_of_a_macro_count_towards_prevalence(has_ids):
    reports = ["The lungs are clear."] * 500 + [f"A nodule of {4 + n % 3} mm." for n in range(50)]
    found = mine_concepts(reports, range(550) if has_ids else None)
    assert [(one.name, one.patients, one.is_taught) for one in found] == [("nodule", 50, True)]
    assert found.patients == 550


@pytest.mark.parametrize("spelling", [str, str.lower, str.upper])
@pytest.mark.parametrize("sentence", ["Zorbanek has a nodule", "A nodule in Mrs Zorbanek", "Zorbanek nodule"])
def test_without_patient_ids_no_name_is_mined(sentence, spelling):
    reports = [spelling(f"{sentence}, image {n}.") for n in range(150)] + [f"Clear {n}." for n in range(150)]
    assert "zorban" not in mine_concepts(reports).to_json().lower()


def test_what_the_parser_found_is_learned():
    devices = ["A catheter is seen.", "A stent is seen.", "Surgical clips."] * 4
    reports = [*devices, *["Ground glass in the left lung.", "Ground glass in the right lung."] * 10, *["Clear."] * 20]
    found = mine_concepts(reports, range(len(reports)), findings=["Emphysema", "Lung opacity"])
    labels = ["Medical material", "Lung opacity", "Left lung opacity", "Pacemaker", "Left medical material"]
    for record in (found, found.public(), mine_concepts([]).after(found.public())):
        assert [record.supports(label) for label in labels] == [True, True, True, False, False]
    assert found.never_affirmed == ["Emphysema"]


def test_a_file_of_format_1_gets_its_findings_from_its_concepts(tmp_path):
    concept = {"wordings": {"catheter": 30}, "stems": ["catheter"]}
    (tmp_path / "c.json").write_text(json.dumps({"format_version": 1, "concepts": [concept], "patients": 99}))
    assert Concepts.load(tmp_path / "c.json").public().supports("Medical material")


def test_the_public_record_keeps_only_shipped_and_widely_shared_words():
    said = {"A glorp": 25, "A zorbanek": 12, "A bulla": 12, "Clear": 30}
    reports = [f"{text}, image {n}." for text, count in said.items() for n in range(count)]
    found = mine_concepts(reports, range(len(reports)))
    assert all(map(found.supports, ("Glorp", "Zorbanek", "Bulla")))
    public = found.public()
    assert [public.supports(label) for label in ("Glorp", "Zorbanek", "Bulla")] == [True, False, True]
    assert "zorban" not in public.to_json() and public.public() == public


def test_a_synonym_that_no_table_holds_is_learned_from_its_company():
    both = [f"FINDINGS: Glorp, image {number}. IMPRESSION: Snarf." for number in range(15)]
    reports = [*both, *(f"Snarf {n}." for n in range(5)), *(f"Glorp {n}." for n in range(5)), *map(str, range(99))]
    found = mine_concepts(reports, range(len(reports)))
    assert (target(found, "glorp", "Snarf."), target(found, "glorp", "Snarf. No glorp.")) == (UNKNOWN, ABSENT)


@pytest.fixture(scope="module")
def generated():
    def one(seed):
        rng = np.random.default_rng(seed)
        lesions = {name: Lesion(int(rng.integers(1, 4))) for name in FINDINGS if rng.random() < 0.3}
        if "Pleural effusion" in lesions:
            lesions["Pleural effusion"] = Lesion(2, 20, str(rng.choice(["left", "right"])))
        return lesions, write_report(lesions, rng)

    return one, mine_concepts([one(seed)[1] for seed in range(200)])


@given(seed=st.integers(1000, 10**6))
def test_no_target_contradicts_a_phantom_or_its_mirror_image(generated, seed):
    one, found = generated
    lesions, report = one(seed)
    for name in FINDINGS:
        assert target(found, name.lower(), report) in (UNKNOWN, int(name in lesions))
    if "Pleural effusion" in lesions:
        side = lesions["Pleural effusion"].side
        assert target(found, "pleural effusion", report, side) == PRESENT
        assert target(found, "pleural effusion", swap_sides(report), side) == ABSENT


@given(
    words=st.lists(st.sampled_from([*" ".join([*SENTENCES, ALWAYS]).split(), *",:;(?", "non", "it", "lobes", "and"]))
)
def test_any_words_can_be_read(concepts, words):
    reading = concepts.read(" ".join(words))
    assert {reading.target(statement) for statement in concepts.statements} <= {PRESENT, ABSENT, UNKNOWN}
    assert concepts.supports(" ".join(words)) in (True, False)


def test_saving_and_pickling_lose_nothing(concepts, tmp_path):
    concepts.save(tmp_path / "c.json")
    assert Concepts.load(tmp_path / "c.json") == concepts == pickle.loads(pickle.dumps(concepts))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 9}', "format"),
        ('{"format_version": 1, "concepts": [{}]}', "words"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=rf"c\.json.*{cause}"):
        Concepts.load(tmp_path / "c.json")
