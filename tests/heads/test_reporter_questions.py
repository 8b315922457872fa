"""Reading questions, answering them, and a user's own table of them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ctvlp
from ctvlp.demo.findings import FINDINGS
from ctvlp.errors import InputError, InputWarning, ManifestError
from ctvlp.reports import CT_RATE_FINDINGS, MERLIN_FINDINGS, Vocabulary
from ctvlp.tasks.reporting.findings.head import PRESENT, Findings
from ctvlp.tasks.reporting.questions.answering import answer, understand
from ctvlp.tasks.reporting.questions.reading import Question, read_question
from ctvlp.tasks.reporting.questions.table import PAIRS, learned_questions, pairs_of, seal, with_questions
from tests.heads import tiny_reporter

EFFUSION, NODULE, HEART = "Pleural effusion", "Lung nodule", "Cardiomegaly"
SIZE = "size", "", None, "", True


def read(text, findings=FINDINGS):
    return read_question(text, findings, Vocabulary.default())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Is there a pleural effusion?", (EFFUSION, "presence", "", True)),
        ("Is there a nodule in the chest?", (NODULE, "presence", "", True)),
        ("I need to know if the scan shows an effusion.", (EFFUSION, "presence", "", True)),
        ("Do the lungs show any sign of emphysema?", ("Emphysema", "presence", "", True)),
        ("Is the nodule visible?", (NODULE, "presence", "", True)),
        ("ANY PLEURAL FLUID", (EFFUSION, "presence", "", True)),
        ("Is there fluid in the pleural space, yes or no?", (EFFUSION, "presence", "", True)),
        ("Do you see fluid around the lungs?", (EFFUSION, "presence", "", True)),
        ("Are pulmonary nodules seen in either lung?", (NODULE, "presence", "", True)),
        ("Does the heart look enlarged?", (HEART, "presence", "", True)),
        ("Is there cardiac enlargement or not?", (HEART, "presence", "", True)),
        ("Is the aortic wall calcified?", ("Arterial wall calcification", "presence", "", True)),
        ("Any ground-glass opacities?", ("Lung opacity", "presence", "", True)),
        ("Are there emphysematous changes?", ("Emphysema", "presence", "", True)),
        ("Is the heart normal in size?", (HEART, "presence", "", False)),
        ("Are the lungs free of nodules?", (NODULE, "presence", "", False)),
        ("Can you rule out an effusion?", (EFFUSION, "presence", "", False)),
        ("Is pleural effusion absent?", (EFFUSION, "presence", "", False)),
        ("Isn't there an effusion?", (EFFUSION, "presence", "", None)),
        ("Is there no effusion?", (EFFUSION, "presence", "", None)),
        ("Can an effusion not be excluded?", (EFFUSION, "presence", "", None)),
        ("Is an effusion present or absent?", (EFFUSION, "presence", "", None)),
        ("Is the scan positive or negative for effusion?", (EFFUSION, "presence", "", None)),
        ("How likely is an effusion?", (EFFUSION, "presence", "", None)),
        ("Is there a left-sided effusion?", (EFFUSION, "presence", "left", True)),
        ("Is there a nodule in the right lung?", (NODULE, "presence", "right", True)),
        ("Is the left lung free of nodules?", (NODULE, "presence", "left", False)),
        ("Are there nodules in both lungs?", (NODULE, "presence", "bilateral", True)),
        ("Am I right that there is an effusion?", (EFFUSION, "presence", "", True)),
        ("Which side is the effusion on?", (EFFUSION, "side")),
        ("Which lung has the nodule?", (NODULE, "side")),
        ("Is the effusion on the left or the right?", (EFFUSION, "side")),
        ("Is the nodule in the left or right lung?", (NODULE, "side")),
        ("Is the effusion left, right or bilateral?", (EFFUSION, "side")),
        ("Where is the consolidation located?", ("Consolidation", "side")),
        ("How big is the largest nodule?", (NODULE, *SIZE)),
        ("What's the size of the hiatal hernia in mm?", ("Hiatal hernia", *SIZE)),
        ("What does the nodule measure?", (NODULE, *SIZE)),
        ("How severe is the emphysema?", ("Emphysema", "severity")),
        ("What is the extent of the emphysema?", ("Emphysema", "severity")),
        ("Is the effusion small, moderate or large?", (EFFUSION, "severity", "", None, "", True)),
        ("Is there a large effusion?", (EFFUSION, "presence", "", True, "severe", True)),
        ("Is the emphysema mild?", ("Emphysema", "presence", "", True, "mild")),
        ("After reviewing the images, did they turn up an effusion?", (EFFUSION, "presence", "", True)),
    ],
)
def test_what_a_question_asks(text, expected):
    assert read(text) == Question(*expected)


@pytest.mark.parametrize(
    "text",
    [
        "Is there a pneumothorax?",
        "Is there a pericardial effusion?",
        "Is there a pleural or pericardial effusion?",
        "Is there a thyroid nodule?",
        "Is there a pleural nodule?",
        "Is there subcutaneous emphysema?",
        "Is there coronary artery calcification?",
        "Are there lung metastases?",
        "Is there a hemothorax?",
        "Is there emphysema or an effusion?",
        "Is the nodule malignant?",
        "Is the nodule suspicious?",
        "Is the effusion a concern?",
        "Is the effusion loculated?",
        "Is there a large left effusion?",
        "Is the effusion too large?",
        "Is the nodule larger than 6 mm?",
        "Is there a nodule in the left upper lobe?",
        "Is the effusion only on the left?",
        "Is any pleural fluid left?",
        "How large is the left effusion?",
        "Has the effusion changed?",
        "Is there a history of emphysema?",
        "How many nodules are there?",
        "How severe was the emphysema before?",
        "What caused the effusion?",
        "What is a pleural effusion?",
        "What does the effusion indicate?",
        "Why is the heart enlarged?",
        "Is the heart normal?",
        "Is the scan normal?",
        *("Is there a nodule in the head?", "Is there a nodule in the abdomen?", "Is there an effusion in this slice?"),
        *("Should I worry about the nodule?", "Does the nodule need attention?", "Is the nodule safe?"),
        *("Count the nodules", "Count nodules", "Is there one nodule?", "Describe the nodule", "Assess the effusion"),
        *("Did the effusion develop today?", "Has the patient had an effusion?", "Could he get emphysema?"),
        *("Is the nodule a sign of anything?", "Should we screen for emphysema?", "Is there a trace effusion?"),
        "Gibt es einen Pleuraerguss?",
        "?",
    ],
)
def test_what_is_refused(text):
    with pytest.raises(InputError):
        read(text)


@pytest.mark.parametrize("findings", [CT_RATE_FINDINGS, MERLIN_FINDINGS, ("Left atrial myxoma", "Myxoma", "T4 tumour")])
def test_each_finding_is_told_from_the_others(findings):
    assert [read(f"Is there {name}?", findings) for name in findings] == [
        Question(name, "presence", "", True) for name in findings
    ]


def test_a_nodule_is_the_subject_only_of_a_model_that_knows_nothing_else():
    assert read("Is the nodule spiculated?", ["Spiculation", "Malignancy"]).finding == "Spiculation"
    with pytest.raises(InputError, match="more than one finding"):
        read("Is the nodule spiculated?", ["Spiculation", NODULE])


@given(st.sampled_from(["loculated", "worse", "7", "thyroid", "old", "why"]), st.integers(0, 5))
def test_no_unknown_word_is_passed_over(word, place):
    words = ["is", "there", "a", "pleural", "effusion"]
    with pytest.raises(InputError):
        read(" ".join([*words[:place], word, *words[place:]]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Any effusion?", "Yes. Pleural effusion is present."),
        ("Is it free of effusion?", "No. Pleural effusion is present."),
        ("Is there no effusion?", "Pleural effusion is present."),
        ("Any left effusion?", "No. Pleural effusion is present on the right."),
        ("Any right effusion?", "Yes. Pleural effusion is present on the right."),
        ("Any bilateral effusion?", "No. Pleural effusion is present on the right."),
        ("How deep is the effusion?", "Pleural effusion is present, measuring about 120 mm."),
        ("Is the effusion large?", "Yes. Pleural effusion is present, graded as large."),
        ("Is the effusion mild?", "No. Pleural effusion is present, graded as severe."),
        ("How severe is the effusion?", "Pleural effusion is present, graded as severe."),
        ("Any mild emphysema?", "No. Emphysema is not present."),
        ("Any nodule on the left?", "Yes. Lung nodule is present bilaterally."),
        ("Any emphysema?", "No. Emphysema is not present."),
        ("Is emphysema absent?", "Yes. Emphysema is not present."),
        ("Where is the emphysema?", "Emphysema is not present."),
    ],
)
def test_answers(text, expected):
    names, scores = ["Emphysema", EFFUSION, NODULE], torch.tensor([[0.9, 0.1, 0.1], [0.25, 0.75, 0.5]])
    sides, sizes = torch.tensor([[2, 0, 0], [0, 1, 2]]), torch.tensor([[1.0] * 3, [5, 123, 7]])
    findings = Findings(scores, scores >= 0.5, sides, sizes, torch.tensor([[1, 1, 1], [0, 2, 0]]))
    found = answer(read(text, names), names, findings, 1)
    assert (found["generated_text"], found["score"]) == (expected, scores[1, names.index(found["label"])])


def test_only_what_training_taught_is_answered():
    skill = {EFFUSION: {"presence": 0.9, "side": 0.1, "size": 0.6}, NODULE: {"presence": 0.0}}
    skill["Emphysema"] = {"presence": 0.9, "severity": 0.5}
    config = SimpleNamespace(findings=[*skill, HEART], skill=skill, unassessed_findings=[], name_or_path="")
    processor = SimpleNamespace(vocabulary=Vocabulary.default(), settings=SimpleNamespace(questions=["Is it > 5 mm?"]))
    assert understand("How large is the effusion?", config, processor).kind == "size"
    assert understand("How large is the emphysema?", config, processor).kind == "severity"
    assert understand("please: is it >5 MM", config, processor) == "Is it > 5 mm?"
    for text in (
        "Where is the effusion?",
        "Any left effusion?",
        "How big is the nodule?",
        "Is the effusion large?",
        "Any cardiomegaly?",
        "Is it < 5 mm?",
    ):
        with pytest.raises(InputError, match=r"not trained to answer.*the size of Pleural effusion; 'Is it > 5 mm"):
            understand(text, config, processor)
    processor.settings = SimpleNamespace(sealed_questions=[seal("Which phase?"), seal("Is it > 5 mm?")])
    assert understand("please: is it >5 MM", config, processor) == "Is it > 5 mm?"
    with pytest.raises(InputError, match="one of 2 questions"):
        understand("Is it < 5 mm?", config, processor)
    with pytest.raises(InputError, match="1,000 characters"):
        understand("effusion " * 200, config, processor)


def test_a_table_is_joined_by_path_name_or_study(phantoms, tmp_path):
    rows, path = phantoms["train"].select(range(6)), tmp_path / "qa.csv"
    for column, name in (
        ("Volume", lambda row: row["volume"]),
        ("volume", lambda row: row["patient"]),
        ("study", lambda row: row["study"]),
    ):
        lines = [f"{name(row)};Contrast?;answer {number}" for number, row in enumerate(rows)][:0:-1]
        path.write_text(
            "\n".join(["Our questions", f"{column};QUESTION;Answer", *lines, f"{name(rows[1])};Who is Roe?;NA"])
        )
        joined = with_questions(rows, path)
        assert [pairs_of(row)[:1] for row in joined] == [[], *([["Contrast?", f"answer {n}"]] for n in range(1, 6))]
    with pytest.warns(InputWarning, match="1 of 2 distinct questions"):
        assert learned_questions(joined) == ["Contrast?"]
    for text, message in (
        ("volume,question\na,b", "no column 'answer'"),
        ("volume,question,answer\na,b,c", "training scan"),
    ):
        path.write_text(text)
        with pytest.raises(ManifestError, match=message):
            with_questions(rows, path)


def test_a_question_is_mirrored_with_its_scan_and_only_its_answer_is_learned(phantoms):
    processor = tiny_reporter.processor(augmentation={"flip_left_right": 0.5}, findings_first=True, findings=[EFFUSION])
    collator, rng, seen = ctvlp.StudyCollator(processor), np.random.default_rng(0), set()
    pairs = [["Is the left clear?", "No, the right is."], ["Which part?", "The lingula."]]
    row = phantoms["train"][0] | {"report": "There is a left effusion.", PAIRS: json.dumps(pairs)}
    plain = torch.as_tensor(collator.cache.load(row).voxels)
    for _ in range(60):
        study = processor.load_study(row, collator.cache, rng)
        batch = processor.loss_inputs([study], rng)
        asked = processor.tokenizer.decode(batch["input_ids"][0]).split("\n")[2].partition("<")[0]
        learned = processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0], skip_special_tokens=True)
        seen.add((not study.voxels.equal(plain), asked, learned))
        assert batch["finding_states"].tolist() == [[PRESENT]]
    assert seen == {
        (False, "Report.", "There is a left effusion."),
        (True, "Report.", "There is a right effusion."),
        (False, *pairs[0]),
        (True, "Is the right clear?", "No, the left is."),
        (False, *pairs[1]),
    }
