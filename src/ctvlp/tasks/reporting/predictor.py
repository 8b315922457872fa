"""Reports and answers for scans."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ctvlp.errors import InputError
from ctvlp.inference.drafts import Scores, checked_draft, statement
from ctvlp.inference.embedding import require_text
from ctvlp.inference.engine import batch_size_for, pixel_values_of, require_finite
from ctvlp.reports import MAX_REPORT_LENGTH, Vocabulary, parse_report, split_sentences
from ctvlp.tasks.reporting.findings.head import DIGITS, Findings
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.processing_reporter import CTReporterProcessor
from ctvlp.tasks.reporting.questions.answering import answer
from ctvlp.tasks.reporting.questions.reading import Question
from ctvlp.volumes import Resampled

REPORTS_AT_ONCE = 16
_REWRITE_TEMPERATURE = 0.7
CUT_OFF = "The text reached the token limit before its end, and may lack findings. Raise max_new_tokens."
UNMEASURED = "Training had too few cases to measure how well this model detects its findings."

Results = list[list[dict[str, Any]]]
"""For each scan, its drafts or its answers. Each has a list of `notes`."""
_HEADING_OR_NUMBER = re.compile(r"(?:findings|impression|conclusion)s?: *|\d{1,2}[.)] +", re.IGNORECASE)


class _Written(NamedTuple):
    text: str
    has_ended: bool

    @property
    def notes(self) -> list[str]:
        return [] if self.has_ended else [CUT_OFF]


class _Sampler(LogitsProcessor):
    """Turns greedy decoding into sampling, by Gumbel noise.

    The noise is seeded, and the same for every row, so neither the batch nor torch's random state changes a draft.
    """

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        noise = torch.from_numpy(self.rng.gumbel(size=scores.shape[-1]).astype(np.float32))
        return scores + _REWRITE_TEMPERATURE * noise.to(scores.device)


@dataclass
class ReportWriter:
    """Each method encodes its scans once. Spare keywords are those of `generate`, and no text has the draft mark."""

    model: CTReporterModel
    processor: CTReporterProcessor

    def drafts(self, scans: Sequence[Resampled], prompt: str | None = None, **generate: Any) -> Results:
        """Each scan's report, or its `num_return_sequences` reports; with `findings_first`, checked against scores."""
        prompt = require_text(prompt) if isinstance(prompt, str) else prompt
        tokens, offset, findings = self._read(scans)
        written = self._write(tokens, offset, prompt, generate)
        if findings is None or not self.model.config.presence_skill:
            return [[{"generated_text": one.text, "notes": one.notes} for one in row] for row in written]
        scores = self._listed(findings)
        drafts = [[self._checked(one, listed) for one in row] for row, listed in zip(written, scores, strict=True)]
        for attempt in range(self.model.config.rewrites if prompt is None and self._is_greedy(generate) else 0):
            if not (rows := [row for row, (draft,) in enumerate(drafts) if _contradictions(draft)]):
                break
            sampling = generate | {"logits_processor": LogitsProcessorList([_Sampler(attempt)])}
            again = self._write(tokens[rows], None if offset is None else offset[rows], None, sampling)
            for row, (one,) in zip(rows, again, strict=True):
                draft = self._checked(one, scores[row])
                # An unreadable text has a flag but no contradiction, and is no improvement.
                if one.has_ended and len(draft["flags"]) == _contradictions(draft) < _contradictions(drafts[row][0]):
                    drafts[row] = [draft]
        return drafts

    def scores(self, scans: Sequence[Resampled]) -> list[Scores]:
        findings = self._read(scans)[2]
        assert findings is not None
        return self._listed(findings)

    def answers(self, scans: Sequence[Resampled], questions: Sequence[Question | str], **generate: Any) -> Results:
        """Each scan's answer to each question, as `understand` gave it."""
        tokens, offset, findings = self._read(scans)
        config, columns = self.model.config, list[list[dict[str, Any]]]()
        for question in questions:
            if isinstance(question, str):
                written = self._write(tokens, offset, question, generate)
                columns.append([{"generated_text": row[0].text, "notes": row[0].notes} for row in written])
            elif question.finding in config.unassessed_findings:
                text = f"{not_assessed([question.finding])} In training, this model did not learn to detect it."
                columns.append([{"generated_text": text, "label": question.finding, "notes": []} for _ in scans])
            else:
                assert findings is not None
                found = (answer(question, config.findings, findings, row) for row in range(len(scans)))
                columns.append([one | {"notes": self._skill_notes()} for one in found])
        return [list(row) for row in zip(*columns, strict=True)]

    def _checked(self, written: _Written, scores: Scores) -> dict[str, Any]:
        config, vocabulary = self.model.config, self.processor.vocabulary
        unlearned = [name for name in config.findings if name not in config.presence_skill]
        decided = {one["label"]: one["present"] for one in scores}
        unassessed = config.unassessed_findings
        listed, noted = (unassessed, []) if config.lists_unassessed else ([], unassessed)
        text = without_unassessed(written.text, unassessed, unlearned, decided, vocabulary, listed)
        notes = [*written.notes, *self._skill_notes(), *filter(None, [not_assessed(noted)])]
        return checked_draft(text, scores, vocabulary) | {"notes": notes}

    def _skill_notes(self) -> list[str]:
        return [] if self.model.config.is_measured else [UNMEASURED]

    def _read(self, scans: Sequence[Resampled]) -> tuple[Tensor, Tensor | None, Findings | None]:
        size = batch_size_for(self.processor)  # far fewer scans fit on a device than reports do
        with self.model.evaluating():
            parts = [
                self.model.read_scans(pixel_values_of(scans[start : start + size], self.model, self.processor))
                for start in range(0, len(scans), size)
            ]
        tokens, offsets, found = zip(*parts, strict=True)
        findings = None
        if found[0] is not None:
            findings = Findings(*(torch.cat([getattr(one, f.name) for one in found]).cpu() for f in fields(Findings)))
            require_finite(findings.scores, self.model)
        return torch.cat(tokens), None if offsets[0] is None else torch.cat(offsets), findings

    def _listed(self, findings: Findings) -> list[Scores]:
        config = self.model.config
        scored = {name: config.findings.index(name) for name in config.scored_findings}
        return [
            [
                {"label": name, "score": round(scores[index], DIGITS), "present": present[index]}
                for name, index in scored.items()
            ]
            for scores, present in zip(findings.scores.tolist(), findings.present.tolist(), strict=True)
        ]

    def _write(
        self, tokens: Tensor, offset: Tensor | None, prompt: str | None, generate: dict[str, Any]
    ) -> list[list[_Written]]:
        prompts = {name: ids.to(self.model.device) for name, ids in self.processor.prompts(len(tokens), prompt).items()}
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
        texts = self.processor.tokenizer.batch_decode(written, skip_special_tokens=True)
        results = list(map(_Written, map(str.strip, texts), torch.isin(written, ends).any(1).tolist()))
        each = len(results) // len(tokens)
        return [results[start : start + each] for start in range(0, len(results), each)]

    def _is_greedy(self, generate: dict[str, Any]) -> bool:
        """Whether decoding is greedy, with no streamer or other option that a rewrite would override."""
        settings = self.model.generation_config.to_dict() | generate
        is_plain = generate.keys() <= {"tokenizer", "do_sample", "max_new_tokens"}
        return is_plain and not settings["do_sample"] and (settings["num_beams"] or 1) == 1


def _contradictions(draft: dict[str, Any]) -> int:
    return sum(one["contradicted"] for one in draft["findings"])


def not_assessed(findings: Sequence[str]) -> str:
    """A sentence for each finding, such as "Pneumothorax is not assessed."."""
    return " ".join(statement(name, False).replace(" not present.", " not assessed.") for name in findings)


def without_unassessed(
    text: str,
    unassessed: Sequence[str],
    unlearned: Sequence[str],
    decided: Mapping[str, bool],
    vocabulary: Vocabulary,
    always_named: Sequence[str] = (),
) -> str:
    """`text`, where each sentence on a finding that the model cannot detect is replaced by "not assessed".

    Args:
        unassessed: Findings that it detects no better than chance.
        unlearned: Findings that training saw only present, or only absent. Only their denials are taken out.
        decided: Whether each other finding is present. One that shares a dropped sentence gets a plain one.
        always_named: Findings that get such a sentence even if the text does not speak of them.
    """
    named, parts, position = dict.fromkeys(always_named), [], 0
    for sentence in split_sentences(text) if unassessed or unlearned else ():
        found = parse_report(sentence[:MAX_REPORT_LENGTH], [*unassessed, *unlearned, *decided], vocabulary, organs=())
        mentioned = [name for name, finding in found.findings.items() if finding.mentioned]
        dropped = [
            name for name in mentioned if name in unassessed or (name in unlearned and not found.findings[name].present)
        ]
        start = text.index(sentence, position)
        gap, position = text[position:start], start + len(sentence)
        if dropped:
            named |= dict.fromkeys(dropped)
            others = " ".join(statement(name, decided[name]) for name in mentioned if name in decided)
            heading = _HEADING_OR_NUMBER.match(sentence)
            sentence = ((heading[0] if heading and (others or ":" in heading[0]) else "") + others).strip()
        parts.append(gap + sentence if sentence or "\n" in gap else "")
    kept = ("".join(parts) + text[position:]).strip()
    return f"{kept}\n{not_assessed(list(named))}".strip() if named else text
