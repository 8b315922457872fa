"""The processor that every method extends, and its variant for released models that truncate text."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase
from transformers.tokenization_utils_base import PaddingStrategy, TruncationStrategy

from ctvlp.core.progress import Progress
from ctvlp.data.dataset.collator import Study, is_training
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import InputError, ManifestError, ModelError, warn
from ctvlp.labellers import Assertion, Labeller, load_labeller
from ctvlp.labellers.registry import public_name
from ctvlp.models.backbones.text import DEFAULT_TOKEN_LIMIT
from ctvlp.models.base.processing_base import ScanProcessor, ScanSettings
from ctvlp.models.contrastive.chunking import Chunker
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.corpus import LearnedRecord, training_concepts, warn_if_truncated
from ctvlp.models.losses import build_terms
from ctvlp.models.losses.base import add_new
from ctvlp.models.losses.phrasings import checked_prompts, draw_statements
from ctvlp.reports import CT_RATE_FINDINGS, Report, descriptive_text, parse_report, swap_sides
from ctvlp.reports.concepts import Concepts
from ctvlp.reports.vocabulary import as_vocabulary
from ctvlp.volumes import CTVolumeProcessor, Scan

_parse = lru_cache(maxsize=4096)(parse_report)
_descriptive_text = lru_cache(maxsize=2**15)(descriptive_text)  # `prepare` fills it, and loader workers inherit it
_labeller = lru_cache(maxsize=4)(load_labeller)  # not on the processor, which is copied and saved


@dataclass
class ProcessorSettings(ScanSettings):
    """What a processor saves beside its tokenizer and its grid.

    Args:
        findings: What the statement loss teaches, and what zero-shot scores when no label is given.
        prompts: Zero-shot's "present" and "absent" sentences, or a dict with a list of each under those keys.
        vocabulary: The report parser's words: a file, a dict or a `Vocabulary`. It is saved whole.
        unmentioned_is_absent: Whether a finding that a report does not mention counts as denied.
        phrasings: How many wordings of each statement one batch uses.
        max_text_length: The tokens that the text encoder reads at once. By default the tokenizer's limit, up to 512.
        labeller: What reads the statement loss's targets from the reports: a registered name, or a model. By default
            the rules, with `vocabulary`. It is loaded only for training.
        loss_terms: The terms whose inputs a batch holds, which `use_loss_terms` copies from the model's config. The
            statement loss's inputs are added unless `statement` is 0 here.
        unused_inputs: The method's inputs that a batch leaves out, since their terms are off. `use_loss_terms` sets it.
        whole_report: Give the text tower each report whole, identifiers and history included, and not only its findings
            and impression. It is true for a processor that was saved without this setting.
    """

    findings: list[str] = field(default_factory=lambda: list(CT_RATE_FINDINGS))
    prompts: list[str] | dict[str, list[str]] = field(default_factory=lambda: ["{} is present.", "{} is not present."])
    vocabulary: Any = None
    unmentioned_is_absent: bool = True
    phrasings: int = 2
    max_text_length: int | None = None
    labeller: str | None = None
    loss_terms: dict[str, Any] = field(default_factory=dict)
    unused_inputs: list[str] = field(default_factory=list)
    whole_report: bool = False


class ContrastiveProcessor(LearnedRecord, ScanProcessor):
    """Turns scans and text into a model's inputs.

    A method extends `loss_inputs` for what its loss needs per batch, and `prepare` for what it computes once.

    Args:
        feature_extractor: The grid and the HU window.
        tokenizer: The text encoder's.
        settings: The fields of `settings_class`, by default `ProcessorSettings`.

    Attributes:
        concepts: What `ctvlp.prepare` found in the training reports. It is saved in a separate file.

    Example:
        >>> grid = CTVolumeProcessor(size={"depth": 64, "height": 96, "width": 96})
        >>> processor = ContrastiveProcessor(grid, tokenizer, findings=["Emphysema"])
    """

    settings_class: ClassVar[type[ScanSettings]] = ProcessorSettings
    needs_report = True
    recipe_defaults: ClassVar[dict[str, Any]] = {}
    """Settings whose default is another when a recipe builds a new model."""
    derived_from_findings: ClassVar[tuple[str, ...]] = ()
    """Settings that are worked out afresh when a checkpoint goes on with other findings."""

    def __init__(
        self, feature_extractor: CTVolumeProcessor, tokenizer: PreTrainedTokenizerBase, **settings: Any
    ) -> None:
        super().__init__(feature_extractor, tokenizer, **settings)
        self.concepts = Concepts()
        self.settings.findings = list(self.settings.findings)
        self.settings.prompts = checked_prompts(self.settings.prompts)
        self.settings.vocabulary = as_vocabulary(self.settings.vocabulary)
        if self.settings.phrasings < 1:
            raise ModelError(f"cannot be {self.settings.phrasings}", "Give 1 or more.", source="processor.phrasings")

    def __call__(  # type: ignore[override]
        self,
        images: Scan | Sequence[Scan] | None = None,
        text: str | Sequence[str] | None = None,
        return_tensors: str | None = None,
        *,
        padding: bool | str = True,
        truncation: bool | str = False,
        max_length: int | None = None,
        **reading: Any,
    ) -> BatchFeature:
        """Read scans onto the model's grid, and tokenize texts.

        Args:
            images: A scan or a list of them: paths, or anything else that `load_volume` takes.
            text: A text or a list of them.
            return_tensors: "pt" for torch. By default NumPy.
            padding: To the longest text, or to "max_length".
            truncation: Cut a text at `max_length`, in any of transformers' spellings. By default nothing is lost: a
                longer text is split between sentences into chunks, which the model pools.
            max_length: The tokens in a chunk. By default, and at most, what the text encoder reads at once.
            reading: How to read the scans, as for `load_volume`.

        Returns:
            `pixel_values` (scans, channels, depth, height, width); `input_ids` and `attention_mask` (texts, tokens),
            or (texts, chunks, tokens) if any text was split.

        Example:
            >>> processor(images="scan.nii.gz", text=["Emphysema.", "No emphysema."], return_tensors="pt")
        """
        reading = self._reading_options(reading)
        if images is None and text is None:
            raise InputError("the processor was given nothing", "Pass images, text or both.")
        inputs = {} if images is None else dict(self.feature_extractor(images, "pt", **reading))
        if text is not None:
            inputs["input_ids"], inputs["attention_mask"] = self._tokenize(text, padding, truncation, max_length)
        return BatchFeature({name: tensor.numpy() for name, tensor in inputs.items()}, tensor_type=return_tensors)

    @property
    def model_input_names(self) -> list[str]:
        return ["pixel_values", "input_ids", "attention_mask"]

    @property
    def chunker(self) -> Chunker:
        limit = self.settings.max_text_length or min(self.tokenizer.model_max_length, DEFAULT_TOKEN_LIMIT)
        return Chunker(self.tokenizer, limit)

    def use_loss_terms(self, config: ContrastiveConfig) -> Self:
        """Give batches the inputs of a model's loss terms, and of no others. Call it before `ctvlp.prepare`.

        Args:
            config: The model's config.

        Returns:
            This processor.

        Example:
            >>> collator = StudyCollator(processor.use_loss_terms(model.config))
        """
        self.settings.loss_terms = {"statement": 0.0} | copy.deepcopy(config.loss_terms)
        self.settings.unused_inputs = self.unused_inputs(config)
        return self

    def unused_inputs(self, config: Any) -> list[str]:
        """Which of the method's `loss_inputs` a model with this config does not read."""
        return []

    def report_text(self, report: str) -> str:
        """The part of a report that the text tower is given, in training and in retrieval.

        Args:
            report: A manifest's whole cell.

        Returns:
            Its findings and impression, without identifiers, signature or comparing words, which may leave nothing.
            With the setting `whole_report`, the whole cell.

        Example:
            >>> processor.report_text("HISTORY: Cough. FINDINGS: New left effusion.")
        """
        return report if self.settings.whole_report else _descriptive_text(report, self.settings.vocabulary)

    def parse(self, report: str) -> Report:
        return self._parse_for(report, self.settings.findings)

    @property
    def labeller(self) -> Labeller:
        named = self.settings.labeller
        return _labeller(self.settings.vocabulary if named in (None, "rules") else named)

    def assertions(self, reports: Sequence[str], progress: Progress | None = None) -> np.ndarray:
        """What each report says of each of the processor's findings: `Assertion` values, (reports, findings)."""
        if self.settings.labeller:
            self.labeller.check(self.settings.findings)  # its answers are remembered
        return self.labeller.read(reports, self.settings.findings, progress)

    def prepare(self, dataset: Any, config: Any = None, progress: Progress | None = None) -> Any:
        """Drop rows with no text to learn from. A labeller reads every report now, and loader workers inherit that."""
        if "report" in dataset.column_names:
            dataset = self._with_descriptive_text(dataset)
        if self.settings.labeller and (config is None or config.has_loss_terms):
            reports = dataset["report"][:]
            mirrored = map(swap_sides, reports if self.augmentation.flip_left_right else ())
            self.assertions([*reports, *mirrored], progress)
            self.labeller.release()
        if config is None and len(dataset) and "report" in dataset.column_names and is_training(dataset[0]):
            self.read_corpus(dataset, progress)  # a run, which gives its config, has done so before it read the scans
        return dataset

    def _with_descriptive_text(self, dataset: Any) -> Any:
        """Test rows are kept, since their scans can still be scored."""
        splits = dataset["split"][:] if "split" in dataset.column_names else ["train"] * len(dataset)
        kept = [
            index
            for index, (report, split) in enumerate(zip(dataset["report"][:], splits, strict=True))
            if split == "test" or not report or self.report_text(report)
        ]
        if len(kept) == len(dataset):
            return dataset
        cause = f"{len(dataset) - len(kept)} of {len(dataset)} {splits[0]} reports have no findings or impression"
        if not kept:
            raise ManifestError(cause, "Check that the `report` column holds them, and not only the history.")
        warn(f"{cause}, and are left out.")
        return dataset.select(kept)

    def read_corpus(self, dataset: Any, progress: Progress | None = None) -> None:
        """Mine the training rows' reports into `concepts`, and warn if many of them are too long to be read whole."""
        self.concepts = training_concepts(dataset, self, progress).after(self.concepts)
        warn_if_truncated(dataset, self)

    def burdens(self, row: Row) -> dict[str, tuple[float, float]]:
        """For a method that orders studies by burden: each finding's burden in a row, and the confidence in that."""
        return {}

    def positive_findings(self, row: Row) -> list[str]:
        """The findings that a row's report affirms."""
        assertions = zip(self.settings.findings, self.assertions([row["report"]])[0], strict=True)
        return [name for name, assertion in assertions if assertion == Assertion.PRESENT]

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        """The batch's text, and whatever else the losses need.

        Args:
            studies: The batch's studies, loaded and augmented.
            rng: The batch's random numbers. Every random choice is made here, and none in the model.

        Returns:
            `input_ids`, `attention_mask` and the loss terms' inputs, each (batch, ...).
        """
        chunker, dropout = self.chunker, self.augmentation.sentence_dropout
        texts = []
        for study in studies:
            if not (text := self.report_text(study.report)) and study.is_training:
                remedy = "ctvlp.prepare(data, processor) leaves such rows out."
                raise ManifestError("its report has no findings or impression", remedy, source=str(study.row["volume"]))
            texts.append(chunker.sample(text, dropout, rng) if study.is_training else text)
        inputs = dict(zip(("input_ids", "attention_mask"), chunker.encode(texts), strict=True))
        terms = build_terms({"statement": 1.0} | self.settings.loss_terms)
        if terms and terms[0].name != "statement":
            # Drawn and dropped, so that the other terms' draws for a seed do not depend on whether this term is on.
            draw_statements(self.settings.findings, self.settings.prompts, len(studies), self.settings.phrasings, rng)
        for term in terms:
            add_new(inputs, term.inputs(studies, rng, self), term.name)
        return inputs

    def encode_per_study(self, texts: Sequence[str], studies: int) -> tuple[Tensor, Tensor]:
        """Ids and mask (studies, texts per study, ...) for texts listed study by study."""
        input_ids, mask = self.chunker.encode(texts)
        return input_ids.unflatten(0, (studies, -1)), mask.unflatten(0, (studies, -1))

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """As in `ScanProcessor`. A model that was saved without `whole_report` was trained on whole reports."""
        settings = {"whole_report": True} | processor_dict.get("settings", {})
        return super().from_dict(processor_dict | {"settings": settings}, **kwargs)

    def saved_settings(self) -> dict[str, Any]:
        saved = super().saved_settings() | {"vocabulary": self.settings.vocabulary.to_dict()}
        saved["labeller"] = public_name(self.settings.labeller)
        return saved

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(grid={self.feature_extractor.grid_settings()}, findings={self.settings.findings})"
        )

    def _tokenize(self, text: Any, padding: Any, truncation: Any, max_length: int | None) -> tuple[Tensor, Tensor]:
        texts = [text] if isinstance(text, str) else list(text)
        if not texts or not all(isinstance(item, str) for item in texts):
            raise InputError("text must be a string, or a list of one or more strings")
        padding = _strategy("padding", padding, PaddingStrategy, "longest", "do_not_pad")
        truncation = _strategy("truncation", truncation, TruncationStrategy, "longest_first", "do_not_truncate")
        limit, cuts = self.chunker.limit, truncation in ("longest_first", "only_first")
        chunker = Chunker(self.tokenizer, min(max_length or limit, limit))
        input_ids, mask = chunker.encode(texts, truncate=cuts, pad_to_limit=padding == "max_length")
        if truncation == "only_second" and mask.ndim == 3:
            raise InputError("a text is too long, and has no second part to cut", "Pass truncation=True.")
        if (max_length or 0) > limit and (mask.ndim == 3 or mask.shape[-1] == limit):
            warn(f"max_length is {max_length}, but the text encoder reads {limit} tokens at once, so that is used.")
        if padding == "do_not_pad" and not mask.all():
            warn("These texts differ in length, so they are padded all the same. Pass them one at a time.")
        return input_ids, mask

    def _parse_for(self, report: str, findings: Sequence[str]) -> Report:
        return _parse(report, tuple(findings), self.settings.vocabulary, organs=tuple(self.organs))


def paired_with_masks(images: Any, masks: Any) -> tuple[list[Any], list[Any]]:
    """A processor's `images` and `masks`, each one or a list, as two lists of the same length."""
    scans, masks = (list(given) if isinstance(given, list | tuple) else [given] for given in (images, masks))
    if images is None or len(scans) != len(masks):
        raise InputError("masks and images do not pair up", "Give one mask for each scan.")
    return scans, masks


def _strategy(name: str, given: Any, strategies: Any, on: str, off: str) -> str:
    """One of transformers' names for a way to pad or truncate."""
    known = [strategy.value for strategy in strategies]
    if isinstance(given, str) and given not in known:
        raise InputError(f"cannot be {given!r}", f"Give True, False or one of {', '.join(known)}.", source=name)
    return strategies(given).value if isinstance(given, str) else on if given else off


@dataclass
class TruncatingSettings(ProcessorSettings):
    """Adds `truncation`: whether text beyond `max_text_length` is cut off, or else read in chunks."""

    truncation: bool = True


class TruncatingProcessor(ContrastiveProcessor):
    """For a released model, whose vectors should be its makers': it cuts long text off where they do, and warns."""

    settings_class: ClassVar[type[ProcessorSettings]] = TruncatingSettings

    def __call__(  # type: ignore[override]
        self, images: Any = None, text: str | Sequence[str] | None = None, *args: Any, **options: Any
    ) -> BatchFeature:
        """As `ContrastiveProcessor`, but `truncation` defaults to the saved setting."""
        if "truncation" in options or not self.settings.truncation or text is None:
            return super().__call__(images, text, *args, **options)
        inputs = super().__call__(images, text, *args, truncation=True, **options)
        limit = self.chunker.limit
        if inputs["input_ids"].shape[-1] == limit:
            whole = self.tokenizer([text] if isinstance(text, str) else list(text), verbose=False)["input_ids"]
            if max(map(len, whole)) > limit:
                warn(
                    f"Text beyond {limit} tokens is cut off, as this model's makers do. To read all of it, give the "
                    "processor truncation=False, or set that in processor_config.json."
                )
        return inputs
