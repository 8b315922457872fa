"""BERTScore: each token's cosine with its nearest in the other report. No idf weights, and no rescaling."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.errors import ModelError
from ctvlp.evaluation.metrics.bootstrap import ratio
from ctvlp.evaluation.text.pairs import Measure, Pair, mean_of
from ctvlp.models.text_reader import Device, Reader

BERTSCORE_MODEL = "FacebookAI/roberta-large"
"""The bert-score package's model for English."""
_TUNED_LAYERS = {
    "bert-base-multilingual-cased": 9,
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "deberta-xlarge-mnli": 40,
    "distilbert-base-uncased": 5,
    "distilroberta-base": 5,
    "roberta-base": 10,
    "roberta-large": 17,
    "scibert_scivocab_uncased": 8,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}
_PAIRS_AT_ONCE = 32

Embedded = tuple[torch.Tensor, torch.Tensor]
"""A report's unit token vectors, and a mask of those that are not special tokens."""


class BertScorer:
    """`layer` defaults to the one that BERTScore's authors chose for a model of that name, or else the last."""

    def __init__(self, source: StrPath, layer: int | None = None, device: Device = None) -> None:
        self._reader = reader = Reader(AutoModel, source, device, unused=("pooler.",))
        if reader.model.config.is_encoder_decoder:
            reader.model = reader.model.get_encoder()
        depth = reader.model.config.num_hidden_layers
        self.layer = _TUNED_LAYERS.get(reader.name.rpartition("/")[2], depth) if layer is None else layer
        if not isinstance(self.layer, int) or not 0 <= self.layer <= depth:
            raise ModelError(f"has no layer {self.layer!r}", f"Set bertscore_layer from 0 to {depth}.", source=source)
        # Without a space before it, these tokenizers take a text's first word for the middle of one.
        self._prefix = " " if type(reader.tokenizer).__name__.startswith(("Roberta", "GPT2", "Bart")) else ""
        marks = (reader.tokenizer.cls_token_id, reader.tokenizer.sep_token_id)
        self._marks = torch.tensor([mark for mark in marks if mark is not None], dtype=torch.long)

    def measure(self, pairs: Sequence[Pair], progress: Progress) -> Measure:
        scores, split = np.zeros((len(pairs), 2)), set()
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            block = pairs[start : start + _PAIRS_AT_ONCE]
            texts = dict.fromkeys(text for pair in block if pair[0] for text in pair)
            pieces = {text: self._reader.pieces(text, self._prefix) for text in texts}
            split |= {text for text in texts if len(pieces[text]) > 1}
            embedded = self._embed(pieces)
            for row, (candidate, reference) in enumerate(block, start):
                scores[row] = _match(embedded[candidate], embedded[reference]) if candidate else 0
            progress(start + len(block), len(pairs))
        precision, recall = scores.T
        f1 = ratio(2 * precision * recall, precision + recall, 0)
        notes = [f"BERTScore used layer {self.layer} of {self._reader.name}."]
        notes += self._reader.notes_on_length(len(split))
        return mean_of({"bertscore_precision": precision, "bertscore_recall": recall, "bertscore_f1": f1}, notes)

    def _embed(self, pieces: dict[str, list[list[int]]]) -> dict[str, Embedded]:
        flat = [piece for parts in pieces.values() for piece in parts]
        states: dict[int, torch.Tensor] = {}
        for batch, output in self._reader.run(flat, output_hidden_states=True):
            units = torch.nn.functional.normalize(output.hidden_states[self.layer], dim=-1).cpu()
            states |= {index: vectors[: len(flat[index])] for index, vectors in zip(batch, units, strict=True)}
        embedded, in_order = {}, (states[index] for index in range(len(flat)))
        for text, parts in pieces.items():
            ids = torch.tensor([token for piece in parts for token in piece])
            embedded[text] = torch.cat([next(in_order) for _ in parts]), ~torch.isin(ids, self._marks)
        return embedded


def as_scorer(source: BertScorer | StrPath | None, layer: int | None = None, device: Device = None) -> BertScorer:
    return source if isinstance(source, BertScorer) else BertScorer(source or BERTSCORE_MODEL, layer, device)


def _match(candidate: Embedded, reference: Embedded) -> tuple[float, float]:
    (written, written_words), (true, true_words) = candidate, reference
    if not written_words.any() or not true_words.any():
        return 0.0, 0.0
    similarity = written @ true.T
    return similarity.amax(1)[written_words].mean().item(), similarity.amax(0)[true_words].mean().item()
