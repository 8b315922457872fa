"""A model's card, written from its run, with nothing in it that belongs to the machine."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from datasets import DatasetDict
from jinja2 import Environment

from ctvlp.core.files import StrPath
from ctvlp.core.formatting import as_text, markdown_table
from ctvlp.hub import terms
from ctvlp.hub.repos import FORMAT_VERSION, METADATA_KEY, Card, find_card
from ctvlp.hub.results import Result, with_results
from ctvlp.hub.terms import Source, base_models
from ctvlp.inference.support import default_labels, taught_findings
from ctvlp.inference.task import task_of
from ctvlp.models.base.adapters import find_adapter
from ctvlp.models.pretrained import is_on_hub

UNPUBLISHED = "path/to/this/folder"
_HERE = Path(__file__).parent
_SPLIT_COLUMNS = ("Split", "Scans", "Studies", "Patients")
WITHHELD = "(local)"
_SECTIONS = ("towers", "model", "processor", "data")
_CHOICES = ("lr_scheduler_type", "optim", "bf16", "eval_strategy", "save_strategy", "sampler")
"""Settings whose text is one of a few fixed words."""


def card_to_publish(source: StrPath, config: Any, processor: Any, repo_id: str, results: Sequence[Result]) -> Card:
    """The model's card, with any edits, under its new name. One from Trainer or peft is replaced."""
    card = Card.read(path) if (path := find_card(source)) and not find_adapter(source) else None
    if card is None or "generated_from_trainer" in (card.metadata.get("tags") or ()):
        card = new_card(config, processor, [Source(terms.DATA, "not recorded"), Source("base models", "not recorded")])
    return with_results(named(card, repo_id), repo_id, results)


def named(card: Card, repo_id: str) -> Card:
    """The card with a snippet that loads `repo_id`."""
    return Card(card.metadata, re.sub(r'(?m)^checkpoint = ".*"$', f'checkpoint = "{repo_id}"', card.text))


def new_card(
    config: Any,
    processor: Any,
    sources: Sequence[Source],
    recipe: Mapping[str, Any] | None = None,
    studies: DatasetDict | None = None,
    results: Sequence[Result] = (),
    notice: str = "",
) -> Card:
    """A card that holds no path, report or id. `recipe` is resolved, and `notice` is Markdown that goes first."""
    encoder = getattr(config, "encoder_config", config)
    method, untrained = encoder.model_type, getattr(encoder, "untrained_terms", [])
    task = task_of(config)
    paper = yaml.safe_load((_HERE / "papers.yaml").read_text(encoding="utf-8")).get(method, {})
    title = " ".join(filter(None, [paper.get("name", method), config.recipe]))
    sources, findings = list(dict.fromkeys(sources)), getattr(processor.settings, "findings", None) or []
    shown = public_recipe(recipe, [config.to_dict(), processor.to_dict()]) if recipe else None
    recipe_text = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, default_flow_style=None) if shown else ""
    is_method = hasattr(processor, "concepts")
    labels = (default_labels(config, processor) if is_method else findings)[:2] or ["Emphysema"]
    arguments = f", candidate_labels={json.dumps(labels, ensure_ascii=False)}"
    counts = {
        split: (len(rows), len(set(rows["study"][:])), len(set(rows["patient"][:])))
        for split, rows in (studies or {}).items()
    }
    claims = [one for one in paper.get("claims", ()) if getattr(encoder, one["setting"])]
    concepts = processor.concepts.statements if getattr(config, "loss_terms", {}).get("concepts") else ()

    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": as_text, "span": _span}
    text = environment.from_string((_HERE / "card.md.j2").read_text(encoding="utf-8")).render(
        title=title,
        notice=notice,
        paper=paper,
        claims=[one["text"] for one in claims if one.get("term") not in untrained],
        untrained=untrained,
        has_shared_space=getattr(config, "has_shared_space", True),
        unassessed=getattr(config, "unassessed_findings", ()),
        task=task,
        grid=_grid(processor.feature_extractor),
        checkpoint=UNPUBLISHED,
        arguments=arguments if "prompts" in task.pipeline.options else "",
        counts=counts,
        splits=markdown_table(_SPLIT_COLUMNS, [(split, *row) for split, row in counts.items()]),
        terms=markdown_table(("Role", "Source", "Terms"), [(part.role, part.name, part.terms) for part in sources]),
        recipe=recipe_text,
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe_text))]),
        withheld=WITHHELD,
        training_stats=config.trained_on,
        taught=taught_findings(config, processor) if is_method else [],
        concepts=len({at for at, _ in concepts}),
        sources=sources,
    )
    return with_results(Card(_metadata(config, method, sources), text), title, results)


def _metadata(config: Any, method: str, sources: Sequence[Source]) -> dict[str, Any]:
    def on_hub(is_data: bool) -> list[str]:
        return list(dict.fromkeys(s.repo_id for s in sources if s.repo_id and (s.role == terms.DATA) == is_data))

    listed = [{name: value for name, value in asdict(source).items() if value is not None} for source in sources]
    metadata = {
        "library_name": "ctvlp",
        "pipeline_tag": task_of(config).hub_task,
        "language": ["en"],
        **terms.licence_metadata(sources),
        "tags": ["ct", "radiology", "medical", "vision-language", method.replace("_", "-")],
        "datasets": on_hub(is_data=True),
        "base_model": on_hub(is_data=False),
        METADATA_KEY: {"format_version": FORMAT_VERSION, "sources": listed},
    }
    return {key: value for key, value in metadata.items() if value}


def _grid(volumes: Any) -> str:
    size = f"{' × '.join(map(str, volumes.shape))} voxels"
    return f"{size} of {' × '.join(f'{mm:g}' for mm in volumes.spacing.values())} mm" if volumes.spacing else size


def _span(limits: Mapping[str, Sequence[float]]) -> str:
    return " × ".join(f"{low:.3g}–{high:.3g}" for low, high in zip(limits["min"], limits["max"], strict=True))


def public_recipe(recipe: Mapping[str, Any], saved: Any) -> dict[str, Any]:
    """Numbers and switches stay. Text stays only if it names a Hub repo, is a fixed choice, or is in `saved`.

    `saved` is the config and the processor's settings, which get published anyway. So a new setting that takes a
    path is withheld without being listed here.
    """
    public = {*texts_in(saved), *filter(is_on_hub, base_models(recipe).values())}

    def screened(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: screened(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [screened(item) for item in value]
        is_plain = value is None or isinstance(value, int | float)
        return value if is_plain or (isinstance(value, str) and (key in _CHOICES or value in public)) else WITHHELD

    training = {name: screened(value, name) for name, value in recipe["training"].items() if "hub" not in name}
    sections = {name: screened(recipe[name]) for name in _SECTIONS}
    sections["training"] = {name: value for name, value in training.items() if value != WITHHELD}
    return {"method": recipe["method"], "preset": recipe["preset"], **sections}


def texts_in(tree: Any) -> Iterator[str]:
    """Every string among the values of nested dicts and lists."""
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from texts_in(item)
