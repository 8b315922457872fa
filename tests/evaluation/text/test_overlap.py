import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from ctvlp.evaluation.text import score_reports
from ctvlp.evaluation.text.overlap import tokens_13a
from tests.evaluation.text.builders import CANDIDATES, REFERENCES, pairs


@given(st.lists(st.sampled_from([*"a1.,-/ \n\t\xa0é", "&lt;", "<skipped>", "-\n"]), max_size=60).map("".join))
def test_splitting_word_by_word_equals_sacrebleu(text):
    assert tokens_13a([(text, "")]) == [(Tokenizer13a()(text.rstrip()).split(), [])]


@given(pairs)
def test_bleu_equals_sacrebleu(drawn):
    candidates, references = drawn
    scores = score_reports(*drawn, metrics="bleu")
    corpus = {f"bleu_{n}": BLEU(max_ngram_order=n).corpus_score(candidates, [references]) for n in (1, 2, 3, 4)}
    assert scores.metrics() == pytest.approx({name: found.score / 100 for name, found in corpus.items()})
    each = [BLEU(effective_order=True).sentence_score(ours, [true]).score for ours, true in zip(*drawn, strict=True)]
    assert list(100 * scores.per_pair["bleu_4"]) == pytest.approx(each)


@given(pairs)
def test_rouge_equals_rouge_score(drawn):
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    each = [[found.fmeasure for found in scorer.score(true, ours).values()] for ours, true in zip(*drawn, strict=True)]
    scores = score_reports(*drawn, metrics="rouge")
    np.testing.assert_allclose(scores.per_pair[["rouge_1", "rouge_2", "rouge_l"]], each)
    assert list(scores.metrics().values()) == pytest.approx(np.mean(each, axis=0))


def test_rouge_says_when_it_cannot_read_a_script():
    scores = score_reports(["右肺结节"], ["右肺结节"], metrics="rouge")
    assert scores.metrics()["rouge_1"] == 0
    assert "ROUGE reads only a-z" in scores.notes[0]


def test_cider_equals_pycocoevalcap():
    # From pycocoevalcap 1.2's Cider, given these reports as lower-case 13a tokens without punctuation.
    expected = [3.23719994, 1.18933048, 5.87929771, 0.0, 10.0]
    scores = score_reports(CANDIDATES, REFERENCES, metrics="cider")
    assert list(scores.per_pair["cider_d"]) == pytest.approx(expected)
    assert scores.metrics()["cider_d"] == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("copies", [1, 3])
def test_cider_is_undefined_where_no_word_is_rare(copies):
    scores = score_reports(REFERENCES[:1] * copies, REFERENCES[:1] * copies, metrics="cider")
    assert scores.metrics() == {"cider_d": None}
    assert "undefined" in scores.notes[0]
