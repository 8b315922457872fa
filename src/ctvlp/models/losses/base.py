"""What every loss term is, and the registry that takes more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from ctvlp.core.registry import Registry
from ctvlp.core.validation import record, validate
from ctvlp.data.dataset.collator import Study
from ctvlp.errors import ModelError

if TYPE_CHECKING:
    from datasets import Dataset


class Rows(dict[str, Tensor]):
    """Named tensors with one row per study. Asking for one that is absent says how to get it."""

    def __missing__(self, name: str) -> Tensor:
        raise ModelError(
            f"a loss that is switched on needs `{name}`, which the batch lacks",
            "Build training batches with ctvlp.StudyCollator(processor), from ctvlp.prepare(data, processor), "
            "after processor.use_loss_terms(model.config); or switch that loss off in the config.",
        )


def add_new(tensors: dict[str, Tensor], more: Mapping[str, Tensor], term: str) -> None:
    """Add a loss term's tensors, none of which may replace another's."""
    if taken := [name for name in more if tensors.setdefault(name, more[name]) is not more[name]]:
        raise ModelError(f"the loss term {term} gives `{taken[0]}`, a name that is taken", "Choose another.")


@dataclass
class LossTerm:
    """A loss that any method can switch on, with `loss_terms={name: weight}` in its config.

    A subclass sets `name` and writes `loss`. Its dataclass fields are its settings, which are given as
    `loss_terms={name: {"weight": 0.5, "margin": 0.1}}`. A term has no layers, so a model that it trained loads without
    it. A loss that needs layers belongs in a method.

    Args:
        weight: What the loss is multiplied by. 0 switches it off.

    Example:
        >>> @register_loss_term
        ... class Closeness(LossTerm):
        ...     name = "closeness"
        ...     def loss(self, rows, model):
        ...         return (rows["image_embeds"] - rows["text_embeds"]).square().sum(1).mean()
        >>> config = T3DConfig(loss_terms={"closeness": 0.5})
    """

    name: ClassVar[str] = ""
    reads_scans: ClassVar[bool] = True
    """Whether `encode` reads `pixel_values` or `organ_masks`. If not, only a micro-batch of them is ever unpacked."""
    weight: float = 1.0

    def inputs(self, studies: Sequence[Study], rng: np.random.Generator, processor: Any) -> dict[str, Tensor]:
        """What the collator adds to a batch. Every random choice is made here.

        Args:
            studies: The batch's studies, loaded and augmented, each with its manifest `row` and its `report`.
            rng: The batch's random numbers.
            processor: The method's processor.

        Returns:
            Tensors (batch, ...).
        """
        return {}

    def encode(self, batch: Mapping[str, Tensor], rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        """What `loss` needs of this process's studies. It is then gathered from all processes, with its gradient.

        Args:
            batch: The collator's tensors, those of `inputs` included.
            rows: The unit vectors `image_embeds` and `text_embeds` (batch, projection_dim), and the method's rows.
            model: The method's model. Its `embed_distinct` embeds more texts.

        Returns:
            Tensors (batch, ...), whose other axes no batch changes.
        """
        return {}

    def loss(self, rows: Mapping[str, Tensor], model: Any) -> Tensor:
        """The loss before its weight. Every process computes it, so nothing may be random.

        Args:
            rows: The whole batch's `image_embeds`, `text_embeds`, `study_ids`, `patient_ids` and what `encode` gave.
            model: The method's model. Its `scale` is one over the temperature.

        Returns:
            A scalar.
        """
        raise NotImplementedError

    def weighted(self, rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        """The term's entries in the model's `losses`. One with several parts overrides this."""
        return {self.name: self.weight * self.loss(rows, model)}

    def check_data(self, dataset: "Dataset", processor: Any) -> None:
        """Before the first step, raise an `InputError` if these training rows cannot teach this term."""

    def taught_findings(self, findings: Sequence[str]) -> Sequence[str]:
        """Those of the processor's findings that this term trains by name. Cards and evaluations mark them."""
        return ()


LOSS_TERMS: Registry[type[LossTerm]] = Registry(
    "loss term",
    {
        "concepts": "ctvlp.models.losses.concepts:ConceptLoss",
        "labels": "ctvlp.models.losses.statement:LabelLoss",
        "statement": "ctvlp.models.losses.statement:StatementLoss",
    },
)


def register_loss_term(term: type[LossTerm]) -> type[LossTerm]:
    """Let every method and recipe switch a term on by its `name`.

    Args:
        term: A subclass of `LossTerm`.

    Returns:
        The same class, so that this works as a decorator.

    Example:
        >>> register_loss_term(Closeness)  # then: ctvlp train t3d --set model.loss_terms.closeness=0.5
    """
    LOSS_TERMS.add(term.name, term)
    return term


def settings_of(given: Any) -> dict[str, Any]:
    """A term's settings, from a bare weight or a dict."""
    return {"weight": 1.0, **given} if isinstance(given, Mapping) else {"weight": given}


def build_terms(given: Mapping[str, Any]) -> list[LossTerm]:
    """The terms that are switched on in a `loss_terms` setting: `statement` first, then in the given order."""
    terms = []
    for name in sorted(given, key=lambda name: name != "statement"):
        if (settings := settings_of(given[name]))["weight"]:
            term = LOSS_TERMS.find(name, source="model.loss_terms")
            types = {item.name: item.type for item in fields(term)}
            terms.append(term(**validate(settings, record(types), name=f"model.loss_terms.{name}", error=ModelError)))
    return terms
