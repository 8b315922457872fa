"""What a local language model and a server share as labellers: the prompt, long reports and the cache."""

import hashlib
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from ctvlp.core.files import cache_database
from ctvlp.errors import ModelError, warn
from ctvlp.labellers.base import Assertion, Labeller, without_unassessed
from ctvlp.reports.sentences import halves

FORMAT_VERSION = 1

# No word shares its first token with a refusal, as "unmentioned" would with "unknown".
ANSWERS = {
    "yes": Assertion.PRESENT,
    "no": Assertion.ABSENT,
    "maybe": Assertion.UNCERTAIN,
    "silent": Assertion.UNMENTIONED,
}
PROMPT = (
    "Read this radiology report, which may be in any language. Then answer the question with one word: "
    "yes if the report says that the finding is present, no if it says that it is absent, "
    "maybe if it is unsure, or silent if it does not mention it.\n\n"
    'Report:\n"""\n{report}\n"""\n\n'
    "Is there {finding}? Answer yes, no, maybe or silent."
)
_LEAST_PROBABILITY = 0.5
_SHORTEST_PIECE = 40
_TRIED_FINDINGS = 4
_AFFIRMING = ("There is {}.", "Findings: {} is seen. The bones are intact.")
_DENYING = ("No {}.", "Findings: There is no {}. The bones are intact.")
# The start of <|im_end|>, </s>, [INST] and their like, and the quotes that fence the report.
_MARKUP = re.compile(r'<(?=[^\s\d=])|\[(?=/?[A-Za-z_]+\])|"(?="")')
# What a report says if its pieces differ. The unread piece may be the one that holds the finding.
_PRECEDENCE = (Assertion.PRESENT, Assertion.UNCERTAIN, Assertion.UNREAD, Assertion.ABSENT, Assertion.UNMENTIONED)


class Question(NamedTuple):
    """One finding, asked of one report."""

    report: str
    finding: str

    def prompt(self, special_tokens: Sequence[str] = ()) -> str:
        """The user's turn. A space breaks whatever in the report could pass for a part of the conversation."""
        fields = {name: _MARKUP.sub(r"\g<0> ", text.strip()) for name, text in self._asdict().items()}
        for token in special_tokens:
            fields = {name: text.replace(token, f"{token[0]} {token[1:]}") for name, text in fields.items()}
        return PROMPT.format(**fields).encode(errors="replace").decode()


class LanguageLabeller(Labeller):
    """Asks a language model one question for each report and finding, and keeps the answers on disk.

    A subclass writes `ask`, `name` and `identity`.

    Attributes:
        name: The model's name, with no path or address in it.
        identity: The cache's key, which changes whenever the model does.
        keeps_unread: Whether unreadable answers are cached too, since asking again would give the same answer.
    """

    name: str
    identity: str
    keeps_unread = True
    batch_size = 8

    def ask(self, questions: Sequence[Question]) -> Iterable[Assertion | None]:
        """The model's answer to each question as it comes, or `None` for one that is too long for it."""
        raise NotImplementedError

    def label(self, texts: Sequence[str], findings: Sequence[str]) -> ArrayLike:
        rows = [[Question(text, finding) for finding in findings] for text in texts]
        with self._cache() as cache:
            query = "SELECT assertion, pieces FROM answers WHERE question = ?"
            answers = {one: cache.execute(query, [_key(one)]).fetchone() for row in rows for one in row}
        missing = [question for question, answer in answers.items() if answer is None]
        try:
            for question, answer in zip(missing, self._ask_in_pieces(missing), strict=True):
                answers[question] = answer
        finally:  # after an error or an interrupt too, so that the next run goes on from here
            new = [(_key(question), *answers[question]) for question in missing if answers[question]]
            with self._cache() as cache:
                kept = (row for row in new if self.keeps_unread or row[1] != Assertion.UNREAD)
                cache.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", kept)
        if split := {hash(question.report) for question, (_, pieces) in answers.items() if pieces > 1}:
            self._split.update(split)
            warn(f"Some reports are too long for {self.name}, so it reads them in pieces.")
        if any(assertion == Assertion.UNREAD for assertion, _ in answers.values()):
            warn(f"Some answers of {self.name} are none of {', '.join(ANSWERS)}. Their labels are unknown.")
        return without_unassessed([[answers[question][0] for question in row] for row in rows], texts, findings)

    def trials(self, findings: Sequence[str]) -> Iterator[tuple[str, list[tuple[str, str, bool]]]]:
        yield from super().trials(findings)
        for kind, forms, is_present in (("stated findings", _AFFIRMING, True), ("denials", _DENYING, False)):
            cases = product(findings[:_TRIED_FINDINGS], forms)
            yield kind, [(form.format(name.lower()), name, is_present) for name, form in cases]

    @property
    def description(self) -> str:
        return f"the language model {self.name}"

    @property
    def provenance(self) -> dict[str, Any]:
        return super().provenance | {"prompt": PROMPT}

    def notes(self, texts: Sequence[str], findings: Sequence[str]) -> list[str]:
        split = len(self._split.intersection(map(hash, texts)))
        return [f"Reports too long for {self.name}, read whole but in pieces: {split:,}."] if split else []

    @cached_property
    def _split(self) -> set[int]:
        return set()

    def _ask_in_pieces(self, questions: Sequence[Question]) -> Iterator[tuple[int, int]]:
        """Each answer, and the number of pieces that it took. A report is halved until it fits."""
        for question, answer in zip(questions, self.ask(questions), strict=True):
            if answer is not None:
                yield answer.value, 1
                continue
            if len(question.report) < _SHORTEST_PIECE:
                cause = f"has no room for a report beside the question about {question.finding[:60]!r}"
                raise ModelError(cause, "Choose a model with a longer context.", source=self.name)
            parts = [question._replace(report=half) for half in halves(question.report)]
            answers, pieces = zip(*self._ask_in_pieces(parts), strict=True)
            yield min(answers, key=_PRECEDENCE.index), sum(pieces)

    def _cache(self) -> AbstractContextManager[sqlite3.Connection]:
        """It holds hashes of the questions, and none of their text."""
        name = hashlib.sha256(self.identity.encode(errors="replace")).hexdigest()[:24]
        table = "answers (question BLOB PRIMARY KEY, assertion, pieces)"
        return cache_database(f"labels-v{FORMAT_VERSION}/{name}.sqlite", table)


def answer_begun_by(token: str) -> Assertion | None:
    """The allowed answer that starts with this token, in any letter case. A part of a word needs three letters."""
    start = token.strip().lower()
    return next((answer for word, answer in ANSWERS.items() if word.startswith(start) and word[:3] in start), None)


def likeliest(probabilities: Iterable[tuple[Assertion | None, float]]) -> Assertion:
    """The answer whose first tokens are likeliest; `UNREAD` if the model would rather say something else."""
    totals: defaultdict[Assertion, float] = defaultdict(float)
    for answer, probability in probabilities:
        if answer is not None:
            totals[answer] += probability
    return max(totals, key=totals.__getitem__) if sum(totals.values()) >= _LEAST_PROBABILITY else Assertion.UNREAD


def _key(question: Question) -> bytes:
    return hashlib.sha256(question.prompt().encode()).digest()
