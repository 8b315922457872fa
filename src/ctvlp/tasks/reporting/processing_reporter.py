"""Prompts with room for a scan, and the reports that follow them in training."""

import logging
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PreTrainedTokenizerBase

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.dataset.collator import Study
from ctvlp.errors import InputError, InputWarning, ManifestError, ModelError, warn
from ctvlp.models.base.processing_base import ScanProcessor, ScanSettings
from ctvlp.models.head import pretrained_processor
from ctvlp.models.pretrained import load_tokenizer
from ctvlp.reports import CT_RATE_FINDINGS, swap_sides
from ctvlp.reports.targets import in_finding_order, without_unseen
from ctvlp.tasks.reporting.configuration_reporter import DEFAULT_TOKEN_GRID
from ctvlp.volumes import CTVolumeProcessor, Scan

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

IGNORED = -100
DEFAULT_REPORT_TOKENS = 768
_SCAN = "\ue000"  # marks the scan's place while a chat template is filled; no tokenizer ever sees it
_KEEP_COMPARISONS = "To train on such sentences, set processor.drop_comparisons=false."


@dataclass
class ReporterSettings(ScanSettings):
    """What a reporter's processor saves beside its tokenizer and its grid.

    Args:
        prompt: The instruction that follows the scan.
        system_prompt: The chat template's system message. With None, the template's own, if it has one.
        drop_comparisons: Leave out of the targets each sentence that compares with an earlier study.
        drop_signatures: Leave out signatures, and notes of who was told.
        sort_sentences: Train on each section's sentences in the order of `findings`.
        max_report_tokens: Longer targets are cut.
        token_grid, embedding_token: As in the model's config.
    """

    prompt: str = "Write the radiology report for this CT scan."
    system_prompt: str | None = None
    drop_comparisons: bool = True
    drop_signatures: bool = True
    sort_sentences: bool = False
    findings: list[str] = field(default_factory=lambda: list(CT_RATE_FINDINGS))
    max_report_tokens: int = DEFAULT_REPORT_TOKENS
    token_grid: list[int] = field(default_factory=lambda: list(DEFAULT_TOKEN_GRID))
    embedding_token: bool = False


class CTReporterProcessor(ScanProcessor):
    """Turns scans into the inputs of `generate`.

    Args:
        feature_extractor: The grid and the HU window.
        tokenizer: The language model's.
        settings: The fields of `ReporterSettings`.

    Example:
        >>> CTReporterProcessor.from_pretrained("runs/reporter")("scan.nii.gz", return_tensors="pt")
    """

    settings_class: ClassVar[type[ScanSettings]] = ReporterSettings
    shared_with_config = ("token_grid", "embedding_token")
    needs_report = True

    def __init__(
        self, feature_extractor: CTVolumeProcessor, tokenizer: PreTrainedTokenizerBase, **settings: Any
    ) -> None:
        super().__init__(feature_extractor, tokenizer, **settings)
        if (limit := self.settings.max_report_tokens) < 1:
            raise ModelError(f"cannot be {limit}", "Give 1 or more.", source="processor.max_report_tokens")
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

    def prompts(self, count: int, text: str | Sequence[str] | None = None) -> dict[str, Tensor]:
        """All that `generate` needs for `count` scans, but for their `pixel_values`."""
        text = self.settings.prompt if text is None else text
        texts: list[Any] = list(text) if isinstance(text, list | tuple) else [text] * count
        if len(texts) != count or not all(isinstance(item, str) for item in texts):
            raise InputError(f"the prompt must be one string, or one for each of the {count} scans")
        encoded = {item: self._prompt(item) for item in set(texts)}
        input_ids, mask = self._padded([encoded[item][0] for item in texts], "left")
        positions = torch.stack([encoded[item][1] for item in texts]) + (1 - mask).sum(1, keepdim=True)
        return {"input_ids": input_ids, "attention_mask": mask, "scan_positions": positions}

    def target_text(self, report: str) -> str:
        """What the model is to write for a report: by default, all but its comparisons and signatures."""
        settings = self.settings
        return without_unseen(report, comparisons=settings.drop_comparisons, signatures=settings.drop_signatures)

    def tokens_in(self, reports: Iterable[str]) -> set[int]:
        """The tokens that it takes to write these reports, and their mirror images."""
        texts = {text for report in reports for text in (report, swap_sides(report))}
        return {self.tokenizer.eos_token_id}.union(*map(self._report_ids, texts))

    def prepare(self, dataset: "Dataset", config: Any = None, progress: Progress | None = None) -> "Dataset":
        """Leave out the rows of whose report nothing remains, and say how many reports are shortened."""
        reports = [(report or "").strip() for report in dataset["report"][:]]
        targets = [self.target_text(report) for report in reports]
        kept = [index for index, target in enumerate(targets) if target or not reports[index]]
        if reports and not kept:
            raise ManifestError("every report holds only comparisons and signatures", _KEEP_COMPARISONS)
        if changed := sum(report != target for report, target in zip(reports, targets, strict=True)):
            logger.info("Comparisons or signatures are dropped from %d of %d reports.", changed, len(reports))
        limit = self.settings.max_report_tokens
        if long := sum(len(self._encode(target, is_report=True)) >= limit for target in targets):
            message = f"{long} of {len(reports)} reports are cut at {limit} tokens. Raise processor.max_report_tokens."
            warnings.warn(message, InputWarning, stacklevel=2)
        if len(kept) == len(reports):
            return dataset
        message = f"{len(reports) - len(kept)} reports hold only comparisons and signatures, and are left out."
        warnings.warn(f"{message} {_KEEP_COMPARISONS}", InputWarning, stacklevel=2)
        return dataset.select(kept)

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        """Each prompt with its report, padded on the right. A report that is cut has no end token to learn."""
        prompt, positions = self._prompt(self.settings.prompt)
        sequences = []
        for study in studies:
            if not (report := self._report_ids(study.report)):
                remedy = f"ctvlp.prepare(data, processor) leaves such rows out. {_KEEP_COMPARISONS}"
                cause = "its report holds only comparisons and signatures"
                raise ManifestError(cause, remedy, source=str(study.row["volume"]))
            sequences.append(prompt + [*report, self.tokenizer.eos_token_id][: self.settings.max_report_tokens])
        input_ids, mask = self._padded(sequences, "right")
        labels = input_ids.where(mask.bool(), IGNORED)  # by the mask, since the end token often pads too
        labels[:, : len(prompt)] = IGNORED
        positions = positions.repeat(len(studies), 1)
        return {"input_ids": input_ids, "attention_mask": mask, "scan_positions": positions, "labels": labels}

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | ({"has_chat_template": True} if self.tokenizer.chat_template else {})

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        if processor_dict.get("has_chat_template") and not processor_dict["tokenizer"].chat_template:
            remedy = "Copy it back from the original: without it the prompt is not the one that the model learned."
            raise ModelError("holds no chat_template.jinja", remedy, source=processor_dict["tokenizer"].name_or_path)
        return super().from_dict(processor_dict, **kwargs)

    def _report_ids(self, report: str) -> list[int]:
        text = self.target_text(report)
        if self.settings.sort_sentences:
            text = in_finding_order(text, self.settings.findings)
        return self._encode(text, is_report=True)

    def _prompt(self, instruction: str) -> tuple[list[int], Tensor]:
        """A prompt's ids, and the places in it that the scan's tokens take."""
        text, system = f"{_SCAN}\n{instruction}", self.settings.system_prompt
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
        before, after = map(self._encode, text.split(_SCAN, 1))
        count = math.prod(self.settings.token_grid) + self.settings.embedding_token
        return before + [self._filler] * count + after, len(before) + torch.arange(count)

    def _encode(self, text: str, is_report: bool = False) -> list[int]:
        """In a report, the spelling of a special token is only text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=is_report, verbose=False)

    @property
    def _filler(self) -> int:
        return self.tokenizer.eos_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

    def _padded(self, sequences: Sequence[list[int]], side: str) -> tuple[Tensor, Tensor]:
        rows = [torch.tensor(ids) for ids in sequences]
        masks = [torch.ones_like(row) for row in rows]
        return pad_sequence(rows, True, self._filler, side), pad_sequence(masks, True, 0, side)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(grid={self.feature_extractor.grid_settings()}, prompt={self.settings.prompt!r})"
