"""A pretrained model's pipelines, and the zero-shot score that a heat map explains."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ctvlp.core.arguments import checked_threshold
from ctvlp.data.manifest.columns import require_one_spelling
from ctvlp.errors import InputError, ModelError
from ctvlp.inference import ZeroShotScorer
from ctvlp.inference.embedding import Embedder, require_text
from ctvlp.inference.engine import HOW_TO_FORCE, as_sentences
from ctvlp.inference.identity import fingerprint
from ctvlp.inference.pipeline import Labels, ScanPipeline, as_list, best_first, with_notes
from ctvlp.inference.support import default_labels, label_doubts, labels_elsewhere
from ctvlp.inference.task import LogOdds, Target
from ctvlp.inference.zero_shot import Prompts, prompt_pairs
from ctvlp.volumes import Resampled


class CTZeroShotPipeline(ScanPipeline):
    """``[{"label": ..., "score": ...}]`` for each scan, best first.

    Args:
        candidate_labels: Findings in words. By default, the model's findings. One that it did not learn is refused,
            unless `force=True`. A model of several body regions leaves out those of a region that it does not see.
        prompts: The "present" and the "absent" sentence, with {} for the label. By default, the processor's.
            A list of such pairs averages their log-odds, and "ensemble" stands for the statement loss's 24.
        exclusive: The labels are classes, and their scores sum to 1. Otherwise each is independent of the others.
        burden: Add ``"burden"``, which orders scans that have the finding by how much of it they have.
        decisions: Add ``"present"`` to each finding whose threshold was saved with the model. Those thresholds hold
            only for the processor's prompts.
        threshold: Add ``"present"`` to every finding: whether its score reaches this.

    Example:
        ```python
        classify = pipeline("ct-zero-shot", model="ctvlp-demo/model")
        classify("scan.nii.gz", candidate_labels=["Emphysema", "Lung nodule"])
        ```
    """

    options = ("candidate_labels", "prompts", "exclusive", "burden", "decisions", "threshold")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._scorers: dict[Hashable, ZeroShotScorer] = {}  # at most one, by the text tower's fingerprint
        super().__init__(*args, **kwargs)

    def labels(self, given: Labels = None) -> list[str]:
        """The labels that were asked for, or else the findings that the model learned."""
        labels = default_labels(self.model.config, self.processor) if given is None else as_list(given)
        if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
            raise InputError(f"cannot be {labels!r}", "Name one or more findings in words.", source="candidate_labels")
        return list(dict.fromkeys(map(require_text, labels)))

    def resolve_options(self, options: dict[str, Any], force: bool) -> dict[str, Any]:
        # The encoded prompts are kept between calls, unless the text tower has changed.
        if (current := (id(self.model), fingerprint(self.model, text_only=True))) not in self._scorers:
            self._scorers.clear()
        scorer = self._scorers.setdefault(current, ZeroShotScorer(self.embedder))
        scorer.embedder = self.embedder
        labels, exclusive = self.labels(options.get("candidate_labels")), options.get("exclusive")
        if exclusive:
            require_one_spelling(labels, InputError, "candidate_labels")  # two spellings would split a class's share
            if len(labels) == 1:
                cause = f"{labels[0]!r} is the only class, so it would score 1 in every scan"
                raise InputError(cause, "Name the other classes too, or leave out exclusive.")
        prompts = self.processor.settings.prompts if options.get("prompts") is None else options["prompts"]
        prompt_pairs(prompts)
        thresholds = {}
        if options.get("threshold") is not None:
            thresholds = dict.fromkeys(labels, checked_threshold(options["threshold"]))
        elif options.get("decisions") and not exclusive:
            thresholds = saved_thresholds(self.embedder, labels, prompts)
        notes = label_notes(self.model.config, self.processor, labels, force)
        resolved = {"scorer": scorer, "candidate_labels": labels, "prompts": prompts, "thresholds": thresholds}
        return options | resolved | {"notes": notes, "keeps_all": force or exclusive}

    def _forward(self, scans: Sequence[Resampled], scorer: ZeroShotScorer, **options: Any) -> list[Any]:
        embeds, labels = self.embedder.scans(scans), options["candidate_labels"]
        columns = {"score": scorer.scores(embeds, labels, options["prompts"], options.get("exclusive", False))}
        if options.get("burden"):
            columns["burden"] = scorer.burdens(embeds, labels)
        return [
            self._for_scan(scan, entries, options["notes"], options["keeps_all"])
            for scan, entries in zip(scans, best_first(labels, columns, options["thresholds"]), strict=True)
        ]

    def _for_scan(
        self, scan: Resampled, entries: list[dict[str, Any]], notes: Mapping[str, str], keeps_all: bool
    ) -> list[dict[str, Any]]:
        """The entries with their labels' notes, and without the labels of a region that is not on the scan's grid."""
        labels = [entry["label"] for entry in entries]
        elsewhere = labels_elsewhere(self.model.config, scan.regions, labels)
        for entry, label in zip(entries, labels, strict=True):
            with_notes(entry, [of_label[label] for of_label in (notes, elsewhere) if label in of_label])
        if keeps_all or not elsewhere:
            return entries
        kept = [entry for entry in entries if entry["label"] not in elsewhere]
        if set(labels) == set(self.labels()):  # the default labels stand for the findings of whatever region it sees
            return kept
        note = f"Not scored, as findings of another region than the model saw: {', '.join(sorted(elsewhere))}."
        return with_notes(kept, [note])


def label_notes(config: Any, processor: Any, labels: Sequence[str], force: bool) -> dict[str, str]:
    """The note on each label that has one. Labels that the model did not learn are refused, unless forced."""
    doubts = label_doubts(config, processor, labels)
    if not force and (reasons := [doubt.message for doubt in doubts.values() if doubt.severity == "error"]):
        raise ModelError(as_sentences(reasons), HOW_TO_FORCE)
    return {label: doubt.message for label, doubt in doubts.items()}


def saved_thresholds(embedder: Embedder, labels: Sequence[str], prompts: Prompts) -> dict[str, float]:
    """The model's threshold for each label that has one. A label matches by its tokens, since those make its score."""

    def tokens(label: str) -> tuple[int, ...]:
        return tuple(embedder.processor.tokenizer(label)["input_ids"])

    saved = embedder.model.config.thresholds_for(prompts)
    by_tokens = {tokens(name): threshold for name, threshold in saved.items()}
    return {label: saved.get(label, by_tokens[tokens(label)]) for label in labels if tokens(label) in by_tokens}


class ZeroShotTarget(Target):
    def label(self, label: str, prompts: Prompts | None) -> str:
        return require_text(label)

    def notes(self, label: str, force: bool) -> list[str]:
        return list(label_notes(self.model.config, self.processor, [label], force).values())

    def log_odds(self, label: str, prompts: Prompts | None) -> LogOdds:
        model = self.model
        with torch.inference_mode(False):
            log_odds = ZeroShotScorer(Embedder(model, self.processor)).log_odds([label], prompts)

        def of_pixels(pixels: Tensor) -> Tensor:
            return log_odds(model.as_embeds(model.get_image_features(pixels, return_dict=True).pooler_output))[:, 0]

        return of_pixels


class CTFeatureExtractionPipeline(ScanPipeline):
    """A unit vector for each scan or ``{"text": ...}``: a list of floats, or a tensor with `return_tensors=True`.

    Example:
        ```python
        embed = pipeline("ct-feature-extraction", model="ctvlp-demo/model")
        scan, text = embed(["scan.nii.gz", {"text": "No emphysema."}], return_tensors=True)  # each (dim,)
        ```
    """

    options = ("return_tensors",)

    def resolve_options(self, options: dict[str, Any], force: bool) -> dict[str, Any]:
        self.model.config.require_shared_space("embed")
        return options

    def preprocess(self, item: Any, **reading: Any) -> Resampled | str:
        if not isinstance(item, Mapping) or "text" not in item or "volume" in item:
            return super().preprocess(item, **reading)
        if not isinstance(item["text"], str):
            raise InputError("`text` must be one string", 'For several, pass a list of {"text": ...}.')
        return item["text"]

    def _forward(self, items: Sequence[Resampled | str], return_tensors: bool = False) -> list[Any]:
        texts = [item for item in items if isinstance(item, str)]
        scans = [item for item in items if not isinstance(item, str)]
        of_texts = iter(self.embedder.texts(texts) if texts else ())
        of_scans = iter(self.embedder.scans(scans) if scans else ())
        vectors = [next(of_texts if isinstance(item, str) else of_scans) for item in items]
        return vectors if return_tensors else [vector.tolist() for vector in vectors]
