"""Whether a zero-shot model learned a label in training."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, Literal

from ctvlp.core.files import StrPath
from ctvlp.errors import Doubt, ModelError
from ctvlp.models.loading import load_processor
from ctvlp.reports import CT_RATE_FINDINGS, MERLIN_FINDINGS
from ctvlp.reports.concepts import Concepts
from ctvlp.reports.concepts.labels import finding_of, foreign_to_region, is_negated, names_a_side, needs_other_studies
from ctvlp.reports.concepts.phrases import label_parts

Support = Literal["named", "described", "unseen", "unknown"]
SUPPORTS: dict[Support, str] = {
    "named": "named in training",
    "described": "only described in the reports",
    "unseen": "never seen",
    "unknown": "training not recorded",
}
_MAKERS_FINDINGS = {"chest": CT_RATE_FINDINGS, "abdomen": MERLIN_FINDINGS}
"""By the region of a released model, the findings on which its makers measured it."""
_cached_foreign_to_region = lru_cache(maxsize=4096)(foreign_to_region)  # it is asked for each scan
_NEAREST = 5
_MOST_DEFAULTS = 30


def recorded_concepts(model: StrPath) -> Concepts:
    concepts = getattr(load_processor(model), "concepts", None)
    if concepts is None or not concepts.is_recorded:
        raise ModelError(
            "holds no record of its training reports", "Only a method that ctvlp trained has one.", source=model
        )
    return concepts


def label_support(config: Any, processor: Any, labels: Sequence[str]) -> dict[str, Support]:
    """Each label's place among `SUPPORTS`. It is "unknown" where the model has no whole record of its reports."""
    concepts, vocabulary = processor.concepts, processor.settings.vocabulary
    taught = {finding_of(name, vocabulary) for name in taught_findings(config, processor)}

    def support(label: str) -> Support:
        if finding_of(label, vocabulary) in taught:
            return "named"
        if concepts.supports(label, vocabulary):
            return "described"
        return "unseen" if concepts.is_recorded and concepts.is_complete else "unknown"

    return {label: support(label) for label in labels}


def label_doubts(config: Any, processor: Any, labels: Sequence[str]) -> dict[str, Doubt]:
    """Decide whether a zero-shot model may be asked each label.

    Args:
        config, processor: The model's.
        labels: Findings, in words.

    Returns:
        A `Doubt` for each label that is not known to be learned. An "error" refuses the label, and names the nearest
        ones that the model did learn. A model with no record of its training gives a "note".

    Example:
        >>> label_doubts(model.config, processor, ["Emphysema", "Banana"])["Banana"].severity
        'error'
    """
    doubts = {}
    for label, support in label_support(config, processor, labels).items():
        if support in ("named", "described"):
            continue
        if reason := _refusal(config, processor, label, support):
            nearest = ", ".join(map(repr, _nearest(label, _learned_labels(config, processor))))
            offer = f" The nearest labels that it learned: {nearest}." if nearest else ""
            doubts[label] = Doubt(f"This model did not learn {label!r}: {reason}.{offer}", "error")
        elif not config.released_regions or _outside_region(config, label):
            message = f"Nothing records that this model learned {label!r}. Measure it with `ctvlp evaluate`."
            doubts[label] = Doubt(message)
    return doubts


def labels_elsewhere(config: Any, seen: Sequence[str] | None, labels: Sequence[str]) -> dict[str, str]:
    """For a released model of several regions: the reason for each label that belongs to no region in `seen`."""
    here, reasons = [region for region in config.released_regions if region in (seen or ())], {}
    if len(here) in (0, len(config.released_regions)):
        return {}
    for label in labels:
        regions = [region for region in config.released_regions if not _foreign_to(config, label, region)]
        if regions and set(regions).isdisjoint(here):
            shown = " and ".join(here)
            reasons[label] = f"{label!r} is a finding of the {' or '.join(regions)}, and the model sees the {shown}."
    return reasons


def default_labels(config: Any, processor: Any) -> list[str]:
    """What to score when no label is given: the processor's findings that were learned, or else other learned labels.

    Learned labels that have a threshold follow them. A model that learned nothing keeps its findings, so that
    `label_doubts` says why they are refused.
    """
    findings = processor.settings.findings
    for labels in (findings, _learned_labels(config, processor)[:_MOST_DEFAULTS]):
        support = label_support(config, processor, labels)
        if usable := [label for label in labels if not _refusal(config, processor, label, support[label])]:
            fitted = label_support(config, processor, [name for name in config.thresholds if name not in usable])
            return usable + [name for name, support in fitted.items() if not _refusal(config, processor, name, support)]
    return list(findings)


def taught_findings(config: Any, processor: Any) -> list[str]:
    """The findings that a loss named. The statement loss teaches none that no report affirms."""
    settings, taught = processor.settings, config.taught_findings(processor.settings.findings)
    has_other_truth = settings.labeller not in (None, "rules") or config.loss_terms.get("labels")
    return [name for name in taught if has_other_truth or name not in processor.concepts.never_affirmed]


def _refusal(config: Any, processor: Any, label: str, support: Support) -> str | None:
    if support in ("named", "described"):
        return None
    if is_negated(label, processor.settings.vocabulary):
        return "a label names what is present, and its score is low where that is absent"
    if needs_other_studies(label):
        return "one scan cannot show a change or a history"
    if support == "unseen":
        return "too few of its training reports tell scans apart by that"
    if not config.released_regions:
        return None
    if names_a_side(label) and not config.tells_sides:
        return "it cannot tell left from right"
    settings = processor.settings
    is_saved = label in settings.findings and settings.vocabulary.knows(label)  # as the user's default: it gets a note
    return None if is_saved else _outside_region(config, label)


def _outside_region(config: Any, label: str) -> str | None:
    kept = [region for region in config.released_regions if region in config.trained_on.get("regions", ())]
    reasons = [_foreign_to(config, label, region) for region in kept or config.released_regions]
    return reasons[0] if all(reasons) else None


def _foreign_to(config: Any, label: str, region: str) -> str | None:
    return _cached_foreign_to_region(label, region, _makers_findings(config, region))


def _makers_findings(config: Any, region: str) -> tuple[str, ...]:
    return *config.released_findings.get(region, ()), *_MAKERS_FINDINGS.get(region, ())


def _learned_labels(config: Any, processor: Any) -> list[str]:
    """One name for each thing that the model learned, the findings first."""
    concepts, vocabulary = processor.concepts, processor.settings.vocabulary
    regions = () if concepts.is_recorded and concepts.is_complete else config.released_regions
    released = [name for region in regions for name in _makers_findings(config, region)]
    mined = [concept.name for concept in (*concepts, *concepts.earlier) if concept.is_taught]
    names: dict[str, str] = {}
    for name in (*taught_findings(config, processor), *released, *concepts.parsed_findings, *mined):
        names.setdefault(finding_of(name, vocabulary)[0], name[0].upper() + name[1:].replace("_", " "))
    return list(names.values())


def _nearest(label: str, learned: Sequence[str]) -> list[str]:
    stems = label_parts(label)[0]

    def likeness(name: str) -> tuple[int, float]:
        return len(stems & label_parts(name)[0]), SequenceMatcher(None, label.lower(), name.lower()).ratio()

    return sorted(learned, key=likeness, reverse=True)[:_NEAREST]
