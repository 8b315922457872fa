from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from ctvlp.core.arguments import checked_threshold
from ctvlp.errors import InputError
from ctvlp.inference.drafts import Scores, as_draft, templated_draft
from ctvlp.inference.pipeline import Labels, ScanPipeline, as_list, with_notes
from ctvlp.inference.task import scores_labels, scoring_pipeline, task_of
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.predictor import REPORTS_AT_ONCE, ReportWriter, Results, not_assessed
from ctvlp.tasks.reporting.questions.answering import understand
from ctvlp.tasks.reporting.questions.chat import Chat, is_chat, read_chat
from ctvlp.volumes import Resampled

_SETTINGS = [name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers_"))]
_OF_WRITING = ("prompt", "generate_kwargs", "generation_config", "streamer", *_SETTINGS)
_OF_TEMPLATES = ("candidate_labels", "threshold")


class CTReportGenerationPipeline(ScanPipeline):
    """``[{"generated_text": ...}]`` for each scan or chat. A draft's first line marks it as a machine's.

    A model that scores findings adds ``"findings"``, each with its `label`, `score`, `present`, `sentence` and
    `contradicted`, and ``"flags"``, which says in words where the text contradicts the scores. A zero-shot model or
    a classifier has no language model, so its draft comes from a template.

    Args:
        question: One or a list of them, to answer in place of the draft. Any that the model never learned is refused.
        return_full_text: For a chat, whether `generated_text` is all its messages with the reply, or only the reply.
        templated: Use the template even with a reporter.
        candidate_labels, threshold: For a template: its findings, and the score from which each is present. By
            default the thresholds are the model's, and a finding without one has a score and no sentence.
        prompt: An instruction in place of the one that the model was trained with.
        generate_kwargs: Keywords for `generate`. A `streamer`, and any field of `GenerationConfig` (`num_beams`,
            `do_sample`, `max_new_tokens`, `num_return_sequences`), may also be given directly.

    Example:
        ```python
        write = pipeline("ct-report-generation", model="reporter")
        write("scan.nii.gz", num_beams=4)[0]["generated_text"]
        write("scan.nii.gz", question="Is there a pleural effusion?")[0]["generated_text"]
        ```
    """

    model_class = CTReporterModel
    default_batch_size: int | None = REPORTS_AT_ONCE
    options = ("question", "return_full_text", "templated", *_OF_TEMPLATES, *_OF_WRITING)

    def __init__(self, model: PreTrainedModel, processor: Any = None, **kwargs: Any) -> None:
        if scores_labels(model.config):
            self.model_class, self.default_batch_size = task_of(model.config).pipeline.model_class, None
        super().__init__(model, processor, **kwargs)
        self.scorer = scoring_pipeline(self.model, self.processor) if scores_labels(model.config) else None
        """The pipeline of a zero-shot model or a classifier. None for a reporter."""
        self._check(self.forward_options)

    def __call__(self, inputs: Any = None, *args: Any, images: Any = None, text: Any = None, **kwargs: Any) -> Any:
        """As in transformers' image-text-to-text pipeline, `text` may hold chats, or a question about `images`."""
        inputs = images if inputs is None else inputs
        if inputs is None:
            if not (is_chat(text) or (isinstance(text, list | tuple) and all(map(is_chat, text)))):
                raise InputError("the pipeline was given no scan", "Give a scan, or a chat that holds one.")
            inputs = text
        elif isinstance(text, str):
            kwargs["question"] = text
        elif text is not None:
            raise InputError("text= beside scans must be one question", "Give each scan a chat, or use question=[...].")
        return super().__call__(inputs, *args, **kwargs)

    def is_one_input(self, inputs: Any) -> bool:
        return is_chat(inputs)

    def resolve_options(self, options: dict[str, Any], force: bool) -> dict[str, Any]:
        self._check(options)
        if not self.scorer:
            return options
        labels = {"candidate_labels": self.labels(options.get("candidate_labels"))}
        return options | labels | {"scoring": self.scorer.resolve_options(self.scorer.forward_options | labels, force)}

    def labels(self, given: Labels = None) -> list[str]:
        """The findings that a draft has scores for."""
        return self.scorer.labels(given) if self.scorer else self.model.config.scored_findings

    def decided_labels(self, labels: Sequence[str]) -> list[str]:
        if self.scorer and self.forward_options.get("threshold") is None:
            return self.scorer.decided_labels(labels)
        return list(labels)

    def preprocess(self, item: Any, **reading: Any) -> Any:
        if not is_chat(item):
            return super().preprocess(item, **reading)
        chat = read_chat(item, getattr(self.processor.settings, "prompt", None))
        self._check({"question": chat.question})
        return replace(chat, scan=super().preprocess(chat.scan, **reading))

    def _check(self, options: dict[str, Any]) -> None:
        """Refuse a question, or options that would have no effect, before any scan is read."""
        given = {name for name, value in options.items() if value is not None and value is not False}
        if "question" in given:
            self._understand(options["question"])
            unused, what = given & {"prompt", "templated", "num_return_sequences", *_OF_TEMPLATES}, "a question"
        elif self.scorer or "templated" in given:
            if not self.labels(options.get("candidate_labels")):
                raise InputError("this reporter scores no findings", "Give the model that it was built on.")
            unused = given & {*_OF_WRITING, *([] if self.scorer else ["candidate_labels"])}
            what = "a templated draft" if self.scorer else "a reporter's templated draft"
        else:
            unused, what = given & set(_OF_TEMPLATES), "a draft by a language model"
        if unused:
            raise InputError(f"does not apply to {what}", "Leave it out.", source=min(unused))
        if "threshold" in given:
            checked_threshold(options["threshold"])

    def _understand(self, questions: Any) -> list[Any]:
        return [understand(one, self.model.config, self.processor) for one in as_list(questions) or [questions]]

    def _forward(self, items: Sequence[Any], return_full_text: bool = True, **options: Any) -> Results:
        if not any(isinstance(item, Chat) for item in items):
            return self._results(items, **options)
        replies = []
        for item in items:
            if not isinstance(item, Chat):
                replies += self._results([item], **options)
                continue
            asked: dict[str, Any] = options | ({"question": item.question} if item.question else {})
            self._check(asked)
            replies.append([item.replied(one, return_full_text) for one in self._results([item.scan], **asked)[0]])
        return replies

    def _results(
        self,
        scans: Sequence[Resampled],
        question: str | Sequence[str] | None = None,
        templated: bool = False,
        candidate_labels: Sequence[str] | None = None,
        threshold: float | None = None,
        scoring: dict[str, Any] | None = None,
        prompt: str | None = None,
        generate_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Results:
        writer = ReportWriter(self.model, self.processor)
        options = {"tokenizer": self.processor.tokenizer} | options | (generate_kwargs or {})  # for stop_strings
        if question is not None:
            asked, answers = as_list(question), writer.answers(scans, self._understand(question), **options)
            return [[{"question": text, **one} for text, one in zip(asked, row, strict=True)] for row in answers]
        if templated or self.scorer:
            scores = self.scorer.run_batch(scans, **scoring or {}) if self.scorer else writer.scores(scans)
            drafts = [[self._templated(row, candidate_labels or self.labels(), threshold)] for row in scores]
        else:
            drafts = writer.drafts(scans, prompt, **options)
        return [[one | {"generated_text": as_draft(one["generated_text"])} for one in row] for row in drafts]

    def _templated(self, scores: Scores, labels: Sequence[str], threshold: float | None) -> dict[str, Any]:
        """One scan's draft, in the order of `labels`. The model's decisions hold, unless there is a `threshold`."""
        scores = sorted(scores, key=lambda one: labels.index(one["label"]))
        if threshold is not None:
            scores = [{**one, "present": one["score"] >= threshold} for one in scores]
        draft = templated_draft(scores, getattr(self.model.config, "exclusive", False))
        if not self.scorer:
            unassessed = not_assessed(self.model.config.unassessed_findings)
            draft["generated_text"] = f"{draft['generated_text']} {unassessed}".strip()
        return with_notes(draft, [note for one in scores for note in one.get("notes", ())])
