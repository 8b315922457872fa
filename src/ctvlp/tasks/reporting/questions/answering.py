"""Which questions a reporter has learned, and the answers that its findings give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ctvlp.errors import InputError, ModelError
from ctvlp.inference.drafts import statement
from ctvlp.reports.burden import SEVERITIES
from ctvlp.reports.concepts.phrases import SIDES, SIZES
from ctvlp.tasks.reporting.configuration_reporter import MIN_SKILL
from ctvlp.tasks.reporting.findings.head import COLUMNS, DIGITS, Findings
from ctvlp.tasks.reporting.questions.reading import Question, read_question
from ctvlp.tasks.reporting.questions.table import MAX_QUESTION_LENGTH, question_key, unseal

_PLACES = {"left": " on the left", "right": " on the right", "bilateral": " bilaterally"}
_MAX_SUGGESTIONS = 20


def understand(text: str, config: Any, processor: Any) -> Question | str:
    """What a question asks of a finding; or for one from the user's table, the wording that the model was trained on.

    Any other question is refused.
    """
    skill = getattr(config, "skill", None) or {}
    listed, sealed = (getattr(processor.settings, name, ()) for name in ("questions", "sealed_questions"))
    if not (skill or listed or sealed):
        remedy = "Train one that is: ctvlp train reporter --from PRETRAINED_MODEL --preset full --data manifest.csv"
        raise ModelError("the model was not trained on questions", remedy, source=config.name_or_path or None)
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_QUESTION_LENGTH:
        raise InputError(f"a question must be text of 1 to {MAX_QUESTION_LENGTH:,} characters", "Ask it in words.")
    key = question_key(text)
    if trained := next((wording for wording in listed if question_key(wording) == key), None) or unseal(sealed, text):
        return str(trained)
    unassessed = config.unassessed_findings
    skill = {name: kinds for name, kinds in skill.items() if name not in unassessed}
    # A side or an extent needs `MIN_SKILL`. For presence, `unassessed_findings` has decided.
    learned = {kind: [name for name in skill if skill[name].get(kind, 0) >= MIN_SKILL] for kind in COLUMNS}
    learned["presence"] = [name for name in skill if "presence" in skill[name]]
    try:
        if not config.skill:
            raise InputError("it is not in the table that the model learned")
        question = read_question(text, config.findings, processor.vocabulary)
        name = question.finding
        if question.kind == "size" and name not in learned["size"] and name in learned["severity"]:
            question = replace(question, kind="severity")
        kind = "side" if question.side else "severity" if question.grade else question.kind
        if name not in learned[kind] and name not in unassessed:  # an unassessed finding's answer says so
            raise InputError(f"its training reports did not teach it the {kind} of {name}")
    except InputError as error:
        cause = f"the model was not trained to answer {text!r}: {error}"
        raise InputError(cause, _suggestions(learned, listed, sealed)) from None
    return question


def answer(question: Question, names: Sequence[str], findings: Findings, row: int) -> dict[str, Any]:
    """The answer for one scan. It always restates the finding, so that it shows what the question was taken to mean."""
    place = row, list(names).index(question.finding)
    present, side = bool(findings.present[place]), SIDES[int(findings.sides[place])]
    grade, detail = int(findings.severities[place]), ""
    if present and question.kind == "size":
        detail = f", measuring about {float(f'{findings.sizes[place].item():.2g}'):g} mm"
    elif present and (question.kind == "severity" or question.grade):
        detail = f", graded as {(SIZES if question.by_size else SEVERITIES)[grade]}"
    elif present and (question.kind == "side" or question.side):
        detail = _PLACES[side]
    text = statement(question.finding, present, detail)
    if question.yes_if is not None:
        holds = present and (not question.side or side in (question.side, "bilateral"))
        holds = holds and question.grade in ("", SEVERITIES[grade])
        text = f"{'Yes' if holds == question.yes_if else 'No'}. {text}"
    return {"generated_text": text, "label": question.finding, "score": round(findings.scores[place].item(), DIGITS)}


def _suggestions(learned: dict[str, list[str]], listed: Sequence[str], sealed: Sequence[str]) -> str:
    offers = [f"the {kind} of {', '.join(names)}" for kind, names in learned.items() if names]
    offers += map(repr, listed[:_MAX_SUGGESTIONS])
    if more := len(listed or sealed) - len(listed[:_MAX_SUGGESTIONS]):
        offers.append(f"one of {more:,} {'more ' * bool(listed)}questions in the table that it was trained on")
    return f"Ask for one of these: {'; '.join(offers)}." if offers else "It answers no question."
