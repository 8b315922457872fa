"""Prompts with room for a scan, and the reports that follow them in training."""

import json
import logging
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PreTrainedTokenizerBase

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.dataset.collator import Study, is_training
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import InputError, ManifestError, ModelError, warn
from ctvlp.models.base.processing_base import PrivateFile, ScanProcessor, ScanSettings
from ctvlp.models.head import layout_id, pretrained_processor
from ctvlp.models.pretrained import load_tokenizer
from ctvlp.models.pretrained import reading as naming_failures
from ctvlp.reports import CT_RATE_FINDINGS, Vocabulary, descriptive_text, plain_text, swap_sides
from ctvlp.reports.concepts.mining import MIN_PATIENTS
from ctvlp.reports.sections import split_sections
from ctvlp.reports.targets import in_finding_order, without_unseen
from ctvlp.reports.vocabulary import as_vocabulary
from ctvlp.tasks.reporting.configuration_reporter import DEFAULT_TOKEN_GRID
from ctvlp.tasks.reporting.findings.head import state_of, stated_findings
from ctvlp.tasks.reporting.output_tokens import harmless_words, shared_tokens
from ctvlp.tasks.reporting.questions import table
from ctvlp.volumes import CTVolumeProcessor, Scan

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

IGNORED = -100
DEFAULT_REPORT_TOKENS = 768
_SCAN = "\ue000"  # marks the scan's place while a chat template is filled; no tokenizer ever sees it
_BREAK = "\ue001"  # splits the spelling of a control token in a user's text; no tokenizer sees this either
_DRAWN_PAIR = "<question and answer>"
_KEEP_COMPARISONS = "To train on such sentences, set processor.drop_comparisons=false."


@dataclass
class ReporterSettings(ScanSettings):
    """What a reporter's processor saves beside its tokenizer and its grid.

    Args:
        prompt: The instruction that follows the scan.
        system_prompt: The chat template's system message. With None, the template's default, if it has one.
        drop_comparisons: Leave comparisons with an earlier study out of the targets.
        drop_signatures: Leave out signatures, and notes of who was told.
        descriptive_targets: With `drop_signatures`, train on the findings and the impression alone, where a
            comparison keeps its finding. False in reporters of earlier versions, which drop the whole sentence.
        sort_sentences: Train on each section's sentences in the order of `findings`.
        max_report_tokens: Longer targets are cut.
        token_grid, embedding_token, findings_first: As in the model's config.
        vocabulary: The report parser's words, if not the shipped ones: a file, a dict or a `Vocabulary`.
        question_table: A table of `volume`, `question` and `answer`, which `prepare` joins to the training rows.
        question_share: The chance that a study which has such questions trains on one, and not on its report.
        questions: The table's questions that the model answers, which `prepare` lists. Saved in a private file.
        sealed_questions: Those questions as they are published: each can be decoded only by asking it.
    """

    prompt: str = "Write the radiology report for this CT scan."
    system_prompt: str | None = None
    drop_comparisons: bool = True
    drop_signatures: bool = True
    descriptive_targets: bool = True
    sort_sentences: bool = False
    findings: list[str] = field(default_factory=lambda: list(CT_RATE_FINDINGS))
    max_report_tokens: int = DEFAULT_REPORT_TOKENS
    token_grid: list[int] = field(default_factory=lambda: list(DEFAULT_TOKEN_GRID))
    embedding_token: bool = False
    findings_first: bool = False
    vocabulary: Any = None
    question_table: str | None = None
    question_share: float = 0.5
    questions: list[str] = field(default_factory=list)
    sealed_questions: list[str] = field(default_factory=list)


class CTReporterProcessor(PrivateFile, ScanProcessor):
    """Turns scans into the inputs of `generate`.

    Args:
        feature_extractor: The grid and the HU window.
        tokenizer: The language model's.
        settings: The fields of `ReporterSettings`.

    Example:
        >>> CTReporterProcessor.from_pretrained("runs/reporter")("scan.nii.gz", return_tensors="pt")
    """

    settings_class = ReporterSettings
    shared_with_config = ("token_grid", "embedding_token", "findings_first")
    needs_report = True
    private_file = "_questions.json"

    def __init__(
        self, feature_extractor: CTVolumeProcessor, tokenizer: PreTrainedTokenizerBase, **settings: Any
    ) -> None:
        super().__init__(feature_extractor, tokenizer, **settings)
        if (limit := self.settings.max_report_tokens) < 1:
            raise ModelError(f"cannot be {limit}", "Give 1 or more.", source="processor.max_report_tokens")
        if not 0 < (share := self.settings.question_share) < 1:
            raise ModelError(f"cannot be {share}", "Give a share between 0 and 1.", source="processor.question_share")
        self.settings.vocabulary = self.settings.vocabulary and as_vocabulary(self.settings.vocabulary)
        if tokenizer.eos_token_id is None:
            raise ModelError("the tokenizer has no end token", "Set towers.text to a causal language model.")

    @classmethod
    def from_encoder(cls, source: StrPath | ScanProcessor, language_model: StrPath, **settings: Any) -> Self:
        """A processor with a pretrained model's grid and findings, and a language model's tokenizer.

        Args:
            source: A method's processor, folder or repo id.
            language_model: A causal language model's folder or repo id.
            settings: The fields of `ReporterSettings`.

        Example:
            >>> processor = CTReporterProcessor.from_encoder("runs/t3d", "HuggingFaceTB/SmolLM2-135M-Instruct")
        """
        pretrained = pretrained_processor(source)
        settings.setdefault("findings", list(getattr(pretrained.settings, "findings", CT_RATE_FINDINGS)))
        vocabulary = getattr(pretrained.settings, "vocabulary", None)
        if vocabulary is not None and not all(map(Vocabulary.default().knows, vocabulary.findings)):
            settings.setdefault("vocabulary", vocabulary)  # only if it defines findings that the shipped ones lack
        return cls(pretrained.feature_extractor, load_tokenizer(str(language_model)), **settings)

    def __call__(  # type: ignore[override]
        self,
        images: Scan | Sequence[Scan],
        text: str | Sequence[str] | None = None,
        return_tensors: str | None = None,
        *,
        padding: bool | str = True,
        **reading: Any,
    ) -> BatchFeature:
        """Each scan with its prompt, always padded on the left.

        Args:
            images: A scan or a list of them.
            text: One instruction for all, or one each. By default, the saved `prompt`.
            return_tensors: "pt" for torch. By default NumPy.
            reading: How to read the scans, as for `load_volume`.

        Returns:
            `pixel_values` (scans, channels, depth, height, width), `input_ids` and `attention_mask` (scans, tokens),
            and `scan_positions` (scans, scan tokens).

        Example:
            >>> model.generate(**processor("scan.nii.gz", return_tensors="pt"))
        """
        pixel_values = self.feature_extractor(images, "pt", **self._reading_options(reading))["pixel_values"]
        inputs = {"pixel_values": pixel_values, **self.prompts(len(pixel_values), text)}
        if padding not in (True, "longest") and (padding == "max_length" or not inputs["attention_mask"].all()):
            warn(f"padding={padding!r} has no effect: prompts are always padded to the longest.")
        return BatchFeature({name: tensor.numpy() for name, tensor in inputs.items()}, tensor_type=return_tensors)

    @property
    def model_input_names(self) -> list[str]:
        return ["pixel_values", "input_ids", "attention_mask", "scan_positions"]

    @property
    def vocabulary(self) -> Vocabulary:
        return self.settings.vocabulary or Vocabulary.default()

    def prompts(self, count: int, text: str | Sequence[str] | None = None) -> dict[str, Tensor]:
        """The inputs of `generate` for `count` scans, except `pixel_values`."""
        text = self.settings.prompt if text is None else text
        texts: list[Any] = list(text) if isinstance(text, list | tuple) else [text] * count
        if len(texts) != count or not all(isinstance(item, str) for item in texts):
            raise InputError(f"the prompt must be one string, or one for each of the {count} scans")
        encoded = {item: self._prompt(item) for item in set(texts)}
        input_ids, mask = self._padded([encoded[item][0] for item in texts], "left")
        positions = torch.stack([encoded[item][1] for item in texts]) + (1 - mask).sum(1, keepdim=True)
        return {"input_ids": input_ids, "attention_mask": mask, "scan_positions": positions}

    def target_text(self, report: str) -> str:
        """The training target for a report: by default, the sentences that describe this scan."""
        settings = self.settings
        if settings.descriptive_targets and settings.drop_signatures:
            if settings.drop_comparisons:
                return descriptive_text(report, self.vocabulary)
            report = split_sections(plain_text(report), self.vocabulary).description
        return without_unseen(report, comparisons=settings.drop_comparisons, signatures=settings.drop_signatures)

    def tokens_in(
        self,
        reports: Iterable[str],
        answers: Iterable[str] = (),
        patients: Sequence[Hashable] | None = None,
        *,
        keep_rare_words: bool = False,
    ) -> set[int]:
        """The tokens that it takes to write these texts and their mirror images, less words that few patients share.

        Args:
            reports, answers: The training texts. A word needs the reports of 10 patients, or the answers of 5.
            patients: The patient of each report, then of each answer. Without them, possible names are left out.
            keep_rare_words: Keep every token, as earlier versions did.

        Example:
            >>> tokens = processor.tokens_in(rows["report"], patients=rows["patient"])
        """
        target = lru_cache(maxsize=None)(self._sorted_target)
        targets = [{target(report), target(swap_sides(report))} for report in reports]
        replies = [{answer, swap_sides(answer)} for answer in answers]
        if keep_rare_words:
            return {self.tokenizer.eos_token_id}.union(*map(self._encode, set().union(*targets, *replies)))
        owners = [None] * (len(targets) + len(replies)) if patients is None else list(patients)
        harmless = harmless_words(self.settings.findings, self.vocabulary)
        return {self.tokenizer.eos_token_id}.union(
            shared_tokens(targets, owners[: len(targets)], MIN_PATIENTS, harmless, self._encode),
            shared_tokens(replies, owners[len(targets) :], table.MIN_PATIENTS, harmless, self._encode),
        )

    def prepare(self, dataset: "Dataset", config: Any = None, progress: Progress | None = None) -> "Dataset":
        """Join the question table, drop the rows with an empty target, and log how many reports are shortened."""
        if self.settings.question_table and len(dataset) and is_training(dataset[0]):
            if table.PAIRS not in dataset.column_names:
                dataset = table.with_questions(dataset, self.settings.question_table)
            self.settings.questions, self.settings.sealed_questions = table.learned_questions(dataset), []
        reports = [(report or "").strip() for report in dataset["report"][:]]
        targets = [self.target_text(report) for report in reports]
        kept = [index for index, target in enumerate(targets) if target or not reports[index]]
        if reports and not kept:
            raise ManifestError("every report holds only comparisons and signatures", _KEEP_COMPARISONS)
        if changed := sum(report != target for report, target in zip(reports, targets, strict=True)):
            logger.info("What does not describe the scan is dropped from %d of %d reports.", changed, len(reports))
        limit = self.settings.max_report_tokens
        if long := sum(len(self._encode(target)) >= limit for target in targets):
            warn(f"{long} of {len(reports)} reports are cut at {limit} tokens. Raise processor.max_report_tokens.")
        if len(kept) == len(reports):
            return dataset
        message = f"{len(reports) - len(kept)} reports hold only comparisons and signatures, and are left out."
        warn(f"{message} {_KEEP_COMPARISONS}")
        return dataset.select(kept)

    def load_study(self, row: Row, cache: VolumeCache, rng: np.random.Generator) -> Study:
        """A training row may draw one of its questions, which is then mirrored along with the scan and its report."""
        if not (pairs := is_training(row) and table.pairs_of(row)) or rng.random() >= self.settings.question_share:
            return super().load_study(row, cache, rng)
        joined = "\n".join([row["report"], *pairs[rng.integers(len(pairs))]])  # neither holds a line break
        study = super().load_study({**row, "report": joined}, cache, rng)
        study.report, *pair = study.report.rsplit("\n", 2)
        study.row = {**row, _DRAWN_PAIR: pair}
        return study

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        """Each prompt and report, or question and answer, padded on the right. A truncated one has no end token."""
        settings, report_prompt = self.settings, self._prompt(self.settings.prompt)
        prompts, sequences = [], []
        for study in studies:
            question, answer = study.row.get(_DRAWN_PAIR) or (None, None)
            if not (target := self._encode(answer or self._sorted_target(study.report))):
                remedy = f"ctvlp.prepare(data, processor) leaves such rows out. {_KEEP_COMPARISONS}"
                cause = "its report holds only comparisons and signatures"
                raise ManifestError(cause, remedy, source=str(study.row["volume"]))
            prompts.append(self._prompt(question) if question else report_prompt)
            sequences.append(prompts[-1][0] + [*target, self.tokenizer.eos_token_id][: settings.max_report_tokens])
        input_ids, mask = self._padded(sequences, "right")
        is_answer = torch.arange(mask.shape[1]) >= torch.tensor([[len(ids)] for ids, _ in prompts])
        labels = input_ids.where(mask.bool() & is_answer, IGNORED)  # by the mask, since the end token often pads too
        positions = torch.stack([places for _, places in prompts])
        inputs = {"input_ids": input_ids, "attention_mask": mask, "scan_positions": positions, "labels": labels}
        if settings.findings_first:
            read = partial(stated_findings, names=settings.findings, vocabulary=self.vocabulary)
            listed = [read(self.target_text(study.report), study.row) for study in studies]
            inputs["finding_states"] = torch.tensor([list(map(state_of, found)) for found in listed])
            inputs["layout_id"] = torch.full((len(studies),), layout_id(settings.findings))
        return inputs

    def saved_settings(self) -> dict[str, Any]:
        """The question table's path and its plain questions are left out, since this file is published."""
        saved = super().saved_settings() | {"vocabulary": self.settings.vocabulary and self.vocabulary.to_dict()}
        saved["sealed_questions"] = list(map(table.seal, saved.pop("questions"))) or saved["sealed_questions"]
        del saved["question_table"]
        return saved

    def private_text(self) -> str:
        return json.dumps({"format_version": 1, "questions": self.settings.questions}) * bool(self.settings.questions)

    def load_extras(self, source: StrPath, **options: Any) -> None:
        if path := self.find_private_file(source, **options):
            with naming_failures(path, "Remove it: the model answers the same questions without it."):
                self.settings.questions = self.settings.questions or json.loads(path.read_bytes()).get("questions", [])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | ({"has_chat_template": True} if self.tokenizer.chat_template else {})

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        if processor_dict.get("has_chat_template") and not processor_dict["tokenizer"].chat_template:
            remedy = "Copy it back from the original: without it the prompt is not the one that the model learned."
            raise ModelError("holds no chat_template.jinja", remedy, source=processor_dict["tokenizer"].name_or_path)
        settings = {"descriptive_targets": False} | processor_dict.get("settings", {})
        return super().from_dict(processor_dict | {"settings": settings}, **kwargs)

    def _sorted_target(self, report: str) -> str:
        text, settings = self.target_text(report), self.settings
        if settings.sort_sentences:
            return in_finding_order(text, settings.findings, keep_opening=settings.findings_first)
        return text

    def _prompt(self, instruction: str) -> tuple[list[int], Tensor]:
        """A prompt's ids, and the places in it that the scan's tokens take."""
        text, system = f"{_SCAN}\n{self._escaped(instruction)}", self.settings.system_prompt
        if self.tokenizer.chat_template:
            messages = [] if system is None else [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": text})
            try:
                text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            except TemplateError as error:
                remedy = "If it takes no system message, set processor.system_prompt=null."
                raise ModelError(f"the chat template refuses the prompt ({error})", remedy) from error
        else:
            text = (self.tokenizer.bos_token or "") + (f"{system}\n" if system else "") + f"{text}\n"
        before, after = map(self._encode_escaped, text.split(_SCAN, 1))
        count = math.prod(self.settings.token_grid) + self.settings.embedding_token
        count += len(self.settings.findings) * self.settings.findings_first
        return before + [self._pad_id] * count + after, len(before) + torch.arange(count)

    def _encode(self, text: str) -> list[int]:
        """A user's text, in which the spelling of a control token is only text."""
        return self._encode_escaped(self._escaped(text))

    def _escaped(self, text: str) -> str:
        return self._control_tokens.sub(lambda found: found[0] + _BREAK, text)

    def _encode_escaped(self, text: str) -> list[int]:
        parts = text.split(_BREAK)
        return [one for part in parts for one in self.tokenizer.encode(part, add_special_tokens=False, verbose=False)]

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each. Qwen's `<tool_call>` is one, though it is not marked as special."""
        added = self.tokenizer.added_tokens_decoder.values()
        tokens = [one.content for one in added if one.special or one.content.startswith(("<", "["))]
        return re.compile(f"(?={'|'.join(map(re.escape, tokens))}).", re.DOTALL)

    @property
    def _pad_id(self) -> int:
        return self.tokenizer.eos_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

    def _padded(self, sequences: Sequence[list[int]], side: str) -> tuple[Tensor, Tensor]:
        rows = [torch.tensor(ids) for ids in sequences]
        masks = [torch.ones_like(row) for row in rows]
        return pad_sequence(rows, True, self._pad_id, side), pad_sequence(masks, True, 0, side)
