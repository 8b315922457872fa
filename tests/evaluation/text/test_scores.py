import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.errors import InputError, InputWarning, ReportError
from ctvlp.evaluation.text import score_reports
from tests.evaluation.text.builders import CANDIDATES, REFERENCES, repeat


def score(candidates, references, **options):
    return score_reports(candidates, references, wordnet=False, **options)


@pytest.fixture(scope="module")
def scores():
    return score(CANDIDATES, REFERENCES)


def test_the_references_themselves_score_full_marks():
    found = score(REFERENCES, REFERENCES).metrics()
    assert found.pop("cider_d") == pytest.approx(10)
    assert found.pop("meteor") == pytest.approx(1, abs=1e-3)
    names = "bleu_1 bleu_2 bleu_3 bleu_4 rouge_1 rouge_2 rouge_l clinical_precision clinical_recall clinical_f1"
    assert found == pytest.approx(dict.fromkeys([*names.split(), "clinical_macro_f1", "crg"], 1))
    assert max(found.values()) <= 1


@pytest.mark.parametrize("nothing", ["", " \n", ". . ."])
def test_empty_candidates_earn_nothing(nothing):
    found = score([nothing] * len(REFERENCES), REFERENCES).metrics()
    assert found.pop("clinical_precision") is None
    assert found.pop("crg") == pytest.approx(1 / 3)
    assert set(found.values()) == {0}


@given(st.lists(st.integers(0, 3), min_size=5, max_size=5).filter(any))
def test_weights_equal_repeating_the_pairs(scores, weights):
    weighted, repeated = scores.metrics(weights), score(repeat(CANDIDATES, weights), repeat(REFERENCES, weights))
    assert weighted["cider_d"] == pytest.approx(np.average(scores.per_pair["cider_d"], weights=weights))
    assert weighted | {"cider_d": 0} == pytest.approx(repeated.metrics() | {"cider_d": 0})


def test_no_weight_leaves_everything_undefined(scores):
    assert set(scores.metrics(np.zeros(5, dtype=bool)).values()) == {None}


@pytest.mark.parametrize("weights", [[1] * 4, [1, 1, 1, 1, -1], [0.2] * 5, [np.nan] * 5, [np.inf] * 5])
def test_bad_weights(scores, weights):
    with pytest.raises(InputError, match="5 whole numbers"):
        scores.metrics(weights)


def test_a_pair_without_a_reference_is_left_out_and_keeps_its_row(scores):
    with pytest.warns(InputWarning, match="1 of 6"):
        padded = score(["Emphysema.", *CANDIDATES], [" ", *REFERENCES])
    assert padded.metrics([7, 1, 2, 0, 1, 1]) == scores.metrics([1, 2, 0, 1, 1])
    assert padded.per_pair.iloc[0].isna().all()
    np.testing.assert_array_equal(padded.per_pair[1:], scores.per_pair)


def test_series_are_paired_by_position(scores):
    assert score(pd.Series(CANDIDATES, index=range(5)[::-1]), np.array(REFERENCES)).metrics() == scores.metrics()


def test_says_what_was_not_run(scores, text_encoder):
    assert [note.split()[0] for note in scores.notes if "not run" in note] == ["BERTScore", "GREEN", "RaTEScore"]
    with_model = score(CANDIDATES, REFERENCES, bertscore_model=text_encoder)
    assert with_model.metrics().keys() > {*scores.metrics(), "bertscore_f1"}
    assert "BERTScore was not run" not in " ".join(with_model.notes)


@pytest.mark.parametrize(
    ("candidates", "references", "message"),
    [
        (["a"], ["a", "b"], "1 candidates and 2 references"),
        ("ab", ["a", "b"], "the candidates are a str"),
        (["a"], pd.DataFrame({"report": ["b"]}), "the references are a DataFrame"),
        (["a", float("nan")], ["a", "b"], "candidate 1 is a float"),
        (["a"], [["a"]], "reference 0 is a list"),
        (["a" * 100_001], ["a"], "candidate 0 has 100,001 characters"),
        ([], [], "no reference"),
        (["a"], [""], "no reference"),
    ],
)
def test_bad_pairs(candidates, references, message):
    with pytest.raises(ReportError, match=message):
        score(candidates, references)


def test_bad_choices():
    with pytest.raises(InputError, match=r"'blue' is not a report metric.*bleu"):
        score(["a"], ["a"], metrics=["blue"])
    with pytest.raises(ReportError, match="Name at least one"):
        score(["a"], ["a"], findings=[])
