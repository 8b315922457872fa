import shutil

import bert_score
import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel, RobertaConfig, RobertaModel, RobertaTokenizer

from ctvlp.errors import ModelError
from ctvlp.evaluation.text import score_reports
from tests import tiny

CANDIDATES = ["There is no pleural effusion.", "Mild emphysema is seen.", "Nodule", "There is no pleural effusion."]
REFERENCES = ["There is left pleural effusion.", "Severe emphysema. No lung nodule.", "Nodule", "Cardiomegaly is seen."]
COLUMNS = ["bertscore_precision", "bertscore_recall", "bertscore_f1"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    BertModel(BertConfig(**tiny.TEXT | {"num_hidden_layers": 2, "initializer_range": 0.5})).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def bertscore(candidates, references, model, layer=None):
    return score_reports(candidates, references, metrics="bertscore", bertscore_model=model, bertscore_layer=layer)


@pytest.mark.parametrize("layer", [1, None])
def test_equals_bert_score(encoder, layer, monkeypatch):
    monkeypatch.chdir(encoder)  # bert-score takes any path that holds "t5" for a T5
    expected = bert_score.score(CANDIDATES, REFERENCES, model_type=".", num_layers=layer or 2, batch_size=1)
    scores = bertscore(CANDIDATES * 9, REFERENCES * 9, encoder, layer)
    np.testing.assert_allclose(scores.per_pair[COLUMNS].T, np.tile(np.stack(expected), 9), atol=1e-5)
    assert scores.notes == [f"BERTScore used layer {layer or 2} of {encoder.name}."]


def test_an_empty_candidate_scores_zero(encoder):
    assert bertscore(["", " . "], REFERENCES[:2], encoder).metrics() == dict.fromkeys(COLUMNS, 0)


def test_the_end_of_a_long_report_counts(encoder):
    start = "The lung is seen. " * 40
    scores = bertscore([start + "No nodule.", start + "Severe emphysema."], [start + "No nodule."] * 2, encoder)
    same, different = scores.per_pair["bertscore_f1"]
    assert same == pytest.approx(1)
    assert different < 0.999
    assert "in pieces: 2" in scores.notes[1]


def test_roberta_gets_its_leading_space_and_its_shorter_limit(tmp_path):
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "a", "b", "Ġa", "Ġb"]
    vocabulary = {word: index for index, word in enumerate(words)}
    RobertaTokenizer(vocab=vocabulary, merges=[("Ġ", "a"), ("Ġ", "b")]).save_pretrained(tmp_path)
    RobertaModel(RobertaConfig(**tiny.TEXT | {"max_position_embeddings": 12})).save_pretrained(tmp_path)
    assert "above the 10 tokens" in bertscore(["a " * 9], ["b"], tmp_path).notes[1]

    model, marks = RobertaModel.from_pretrained(tmp_path), (0, 2)
    a, b = (model(torch.tensor([[marks[0], vocabulary[word], marks[1]]]))[0][0] for word in ("Ġa", "Ġb"))
    precision = torch.cosine_similarity(a[1:2], b).max().item()
    assert bertscore(["a"], ["b"], tmp_path).metrics()["bertscore_precision"] == pytest.approx(precision, abs=1e-5)


def test_unusable_models_are_refused(encoder, tmp_path):
    with pytest.raises(ModelError, match=r"has no layer 3.*from 0 to 2"):
        bertscore(CANDIDATES, REFERENCES, encoder, 3)
    with pytest.raises(ModelError, match="could not be loaded"):
        bertscore(CANDIDATES, REFERENCES, tmp_path)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(encoder / name, tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        bertscore(CANDIDATES, REFERENCES, tmp_path)
