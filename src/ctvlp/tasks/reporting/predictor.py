"""Reports for scans."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ctvlp.errors import InputError, InputWarning
from ctvlp.inference.embedding import require_text
from ctvlp.inference.scans import batch_size_for, pixel_values_of, require_finite
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.processing_reporter import CTReporterProcessor
from ctvlp.volumes import Resampled

REPORTS_AT_ONCE = 16
DRAFT_MARK = "[Machine-generated draft. Not reviewed by a radiologist.]"
CUT_OFF = "A report reached the token limit before its end, and may lack findings. Raise max_new_tokens."


def as_draft(report: str) -> str:
    """The mark is part of the text, so that it goes wherever the text is copied."""
    return f"{DRAFT_MARK}\n{report}"


@dataclass
class ReportWriter:
    model: CTReporterModel
    processor: CTReporterProcessor

    def write(self, scans: Sequence[Resampled], prompt: str | None = None, **generate: Any) -> list[str]:
        """Each scan's report, without the draft mark; or its `num_return_sequences` reports, one after the other.

        Keywords are those of `generate`.
        """
        prompt = require_text(prompt) if isinstance(prompt, str) else prompt
        prompts = {name: ids.to(self.model.device) for name, ids in self.processor.prompts(len(scans), prompt).items()}
        size = batch_size_for(self.processor)  # far fewer scans fit on a device than reports do
        with self.model.evaluating():
            parts = [
                self.model.embed_scans(pixel_values_of(scans[start : start + size], self.model, self.processor))
                for start in range(0, len(scans), size)
            ]
        tokens, offset = (None if part[0] is None else torch.cat(part) for part in zip(*parts, strict=True))
        head = self.model.get_output_embeddings()
        check = head.register_forward_hook(lambda _module, _inputs, logits: require_finite(logits, self.model))
        try:
            output = self.model.generate(scan_tokens=tokens, scan_offset=offset, **prompts, **generate)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"no report could be written: {error}", "Check the generation options.") from error
        finally:
            check.remove()
        written = getattr(output, "sequences", output)[:, prompts["input_ids"].shape[1] :].cpu()
        ends = torch.tensor(generate.get("eos_token_id") or self.model.generation_config.eos_token_id)
        if not torch.isin(written, ends).any(1).all():
            warnings.warn(CUT_OFF, InputWarning, stacklevel=2)
        return [text.strip() for text in self.processor.tokenizer.batch_decode(written, skip_special_tokens=True)]
