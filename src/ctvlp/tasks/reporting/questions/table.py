"""A user's table of questions and answers: joining it to the rows, and sealing its questions for publication."""

import hashlib
import json
import logging
import re
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING
from unicodedata import normalize

from ctvlp.core.files import StrPath
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import ManifestError, warn
from ctvlp.reports import MAX_REPORT_LENGTH
from ctvlp.tasks.reporting.questions.words import POLITE

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

PAIRS = "question_answer_pairs"
"""The column that holds each row's pairs, as JSON."""
MAX_QUESTION_LENGTH = 1000
MIN_PATIENTS = 5
"""A question that was asked of fewer patients cannot have been learned, and is refused."""

_WORD = re.compile(r"[^\W_]+|[<>=≤≥%+]")
_CHECK = bytes(8)


def question_key(question: str) -> tuple[str, ...]:
    """What two wordings share that differ only in case, punctuation and a few small words."""
    return tuple(word for word in _WORD.findall(normalize("NFKC", question).casefold()) if word not in POLITE)


def pairs_of(row: Row) -> list[list[str]]:
    return json.loads(row.get(PAIRS) or "[]")


def with_questions(rows: "Dataset", table: StrPath, manifests: Sequence[StrPath] = ()) -> "Dataset":
    """`rows` with the column `PAIRS`. The table names a scan by its path, its file's name or its study."""
    from ctvlp.data.manifest.columns import expanded
    from ctvlp.data.tables.io import read_table
    from ctvlp.evaluation.prediction_files import ID_COLUMNS, scan_ids
    from ctvlp.evaluation.predictions import find_column

    path = expanded(table)
    frame = read_table(path, expect=("question", "answer", *ID_COLUMNS))
    texts = []
    for name, limit in (("question", MAX_QUESTION_LENGTH), ("answer", MAX_REPORT_LENGTH)):
        if not (column := find_column(frame.columns, name, path)):
            remedy = "Give it the columns volume (or study), question and answer, with a line for each question."
            raise ManifestError(f"has no column {name!r}", remedy, source=path)
        texts.append([" ".join(cell.split()) for cell in frame[column]])
        if long := [number for number, cell in enumerate(texts[-1], 1) if len(cell) > limit]:
            raise ManifestError(f"the {name} in row {long[0]} is over {limit:,} characters", "Shorten it.", source=path)
    given, wanted = scan_ids(frame, rows, manifests, path)
    pairs: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for scan, question, answer in zip(given, *texts, strict=True):
        if question and answer:
            pairs[scan].append((question, answer))
    if blank := len(frame) - sum(map(len, pairs.values())):
        warn(f"{blank:,} of {len(frame):,} rows lack a question or an answer, and are left out.", source=path)
    if not (used := sum(len(pairs[scan]) for scan in pairs.keys() & set(wanted))):
        remedy = "Name each scan by its path, its file's name or its study, as the manifest does."
        raise ManifestError("has no question about a training scan", remedy, source=path)
    logger.info("Training on %d of the table's %d questions. The rest are of other scans.", used, len(frame))
    return rows.add_column(PAIRS, [json.dumps(pairs.get(scan, [])) for scan in wanted])


def learned_questions(rows: "Dataset") -> list[str]:
    """The commonest wording of each question that was asked of enough patients."""
    wordings: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    patients = defaultdict(set)
    for row in rows:
        for question, _ in pairs_of(row):
            wordings[key := question_key(question)][question] += 1
            patients[key].add(row.get("patient") or row["volume"])
    learned = [counts.most_common(1)[0][0] for key, counts in wordings.items() if len(patients[key]) >= MIN_PATIENTS]
    if rare := len(wordings) - len(learned):
        warn(
            f"{rare:,} of {len(wordings):,} distinct questions are asked of fewer than {MIN_PATIENTS} patients. "
            "They are trained on, but the model will refuse them as a `question`; pass them as `prompt`."
        )
    return learned


def seal(wording: str) -> str:
    """The wording, masked by a hash of its `question_key`."""
    return b64encode(_masked(_CHECK + wording.encode(), wording)).decode()


def unseal(sealed: Iterable[str], asked: str) -> str | None:
    """The wording among `sealed` that has the `question_key` of `asked`, if there is one."""
    opened = (_masked(b64decode(one), asked) for one in sealed)
    return next((one.removeprefix(_CHECK).decode() for one in opened if one.startswith(_CHECK)), None)


def _masked(data: bytes, question: str) -> bytes:
    mask = hashlib.shake_256(" ".join(question_key(question)).encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))
