"""Which column of a radiology system's export holds what. Headings are compared by `heading_key`."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ctvlp.data.manifest.columns import columns_headed, heading_key
from ctvlp.data.manifest.findings import STRAY, finding_values
from ctvlp.data.manifest.patients import without_placeholders
from ctvlp.errors import ManifestError

_OF_REPORT = "(?:rad|radiology|report|rpt|result|note|document|doc|text|dictation|final|full|plain|obx|obr|blob)*"
_OF_EXAM = "(?:rad|radiology|report|rpt|result|note|final|order|ordr|exam|study|proc|procedure|imaging|ct)*"
_TEXT = "(?:text|txt|body|contents?|section|part|cont|continued|rtf|html|line|en)*[0-9]*"
_CODE = "(?:c|cd|code|name|disp|display|desc|description)*"
_SECTIONS = {
    "history": f"(?:clinical|patient)?(?:history|info(?:rmation)?|details|question|indications?|reason\\w*){_TEXT}",
    "technique": f"(?:technique|protocol){_TEXT}",
    "comparison": f"comparisons?{_TEXT}",
    "report": f"{_OF_REPORT}(?:report|rpt|text|txt|contents?|body){_TEXT}|observationvalue|obx5|documenttext",
    "findings": f"{_OF_EXAM}(?:findings?|narrative|interpretation|gdt){_TEXT}",
    "impression": f"{_OF_EXAM}(?:impressions?|conclusions?|opinion|imp){_TEXT}",
    "recommendation": f"recommendations?{_TEXT}",
    "addendum": f"{_OF_EXAM}addend(?:um|a|ums){_TEXT}",
    "preliminary": f"(?:prelim|preliminary|wetread){_OF_REPORT}{_TEXT}",
}
"""The headings of each part of a report, in the order in which the parts are joined."""
SECTIONS = tuple(_SECTIONS)
DESCRIBING = ("report", "findings", "impression")
_LINE = f"{_OF_REPORT}(?:line|linenumber|lineid|lineseq|(?<!note)seq|sequence|seqnumber|sequencenumber|setid)"
_STATUS = (
    f"(?:{_OF_EXAM}|{_OF_REPORT}|lab|read|observationresult)(?:status|state|stage){_CODE}"
    f"|{_OF_REPORT}(?:type|kind|version|section|component){_CODE}|observationidentifier|obx3|obx11|obr25"
)
_FLAG = "(?:is|has)?(addendum|prelim|preliminary|final)(?:yn|flag|ind|number|seq)?"
_FLAG_WORDS = {"addendum": ("addended", ""), "final": ("final", "preliminary")}  # for yes and for no
_VERSION = f"{_OF_REPORT}(?:version|revision|rev)(?:number)?|noteseq|addendum(?:number|seq)|contactdatereal"
_DOCUMENT = "(?:rad)?(?:report|note|notecsn|document|doc|event|result|addendum)(?:id|key|number)"
_EVENT = (
    "(?:report|result|note|addendum|sign|signed|final|finali[sz]ed|verified|authori[sz]ed|approved|status|updated?"
    "|updt|modified|last|store)+"
)
_TIME = f"{_EVENT}(?:date|time|dt|tm|instant|timestamp|at|on)+|(?:date|time)+{_EVENT}"
_EXAM = "(?:exam|study|proc|procedure)(?:description|name|code)|exam|procedure|description"
_HL7_CODES = {"p": "preliminary", "r": "preliminary", "f": "final", "c": "corrected", "x": "cancelled", "rr": "final"}
_HL7_CODES |= dict.fromkeys(["a", "ar"], "addendum")
_LONG_CELL_WORDS = 12


class Stage(IntEnum):
    """How far a version of a report has come. A later stage supersedes an earlier one."""

    WITHDRAWN = 0
    PRELIMINARY = 1
    FINAL = 2
    CORRECTED = 3


_STAGES = {  # the first that matches counts
    Stage.WITHDRAWN: "cancel|delet|in.?error|retract|void|withdrawn|supersed|obsolete",
    Stage.PRELIMINARY: "prelim|draft|dictated|transcribed|(?:un|not )(?:verif|signed|auth|final)|pending|wet read"
    "|in pro|provisional|interim|partial|incomplete",
    Stage.CORRECTED: "correct|amend|modif|edited|revis|altered|addended",
    Stage.FINAL: "final|signed|verified|auth|approved|complete|validated",
}


class Status(NamedTuple):
    """What a row's status and type columns say of its text."""

    stage: Stage | None = None
    is_addendum: bool = False
    section: str | None = None


class ReportColumns:
    """The columns from which reports are assembled, told apart by heading and content.

    `texts`, and any "line" and "status" in `named`, are the user's choices.

    Attributes:
        texts: The section that each column of text holds, in the order in which they are joined.
        lines: The column that numbers the lines of each column of text, if a row is one line.
        statuses: For each column that tells versions, addenda or sections apart, its cells in words.
        version: A number that rises with each version.
        time: When each version was signed.
        document: An id that the lines of one version share.
        exam: The exam's description.
        unused: Other columns that hold sentences.
    """

    def __init__(self, table: pd.DataFrame, source: Path, texts: Sequence[str], named: Mapping[str, str]) -> None:
        def headed(pattern: str) -> list[str]:
            return [name for name in table if re.fullmatch(pattern, heading_key(name))]

        def numeric(pattern: str) -> str | None:
            return next((name for name in headed(pattern) if _is_numeric(table[name])), None)

        line, status = named.get("line"), named.get("status")
        if line and not _is_numeric(table[line]):
            raise ManifestError(f"the column {line!r} does not hold numbers", "Check --line-column.", source=source)
        self.texts = {name: section_of(name) or "report" for name in texts} or _text_columns(table, source)
        self.lines, line = {}, line or numeric(_LINE)
        for name in self.texts:  # Epic numbers the lines of the narrative and of the impression separately
            if found := numeric(f"{re.escape(heading_key(name).removesuffix('text'))}line(?:number)?") or line:
                self.lines[name] = found
        self.statuses = {}
        candidates = [name for name in headed(f"{_STATUS}|{_FLAG}") if name not in self.texts]
        for name in [*candidates, status] if status else candidates:
            words = _in_words(name, table[name])
            if any(status_of((word,)) != Status() for word in words.unique()):
                self.statuses[name] = words
            elif name == status:
                cause = f"the column {status!r} holds no status that is known, such as {table[status].iloc[0][:40]!r}"
                raise ManifestError(cause, "Known are preliminary, final, corrected and addendum.", source=source)
        self.version = numeric(_VERSION)
        self.time, self.document, self.exam = (next(iter(headed(one)), None) for one in (_TIME, _DOCUMENT, _EXAM))

        others = [name for name in table if name not in self.texts and not section_of(name)]
        self.unused = [name for name in others if _is_prose(table[name])]
        if self.unused and not texts and set(self.texts.values()) & set(DESCRIBING) == {"impression"}:
            names = ", ".join(map(repr, self.unused))
            cause = f"has an impression, and sentences under {names} that may be the findings"
            raise ManifestError(cause, "Name each column of the report with --report-column.", source=source)


def section_of(heading: str) -> str | None:
    """The part of a report that a heading names: one of `SECTIONS`."""
    key = heading_key(heading)
    return next((section for section, pattern in _SECTIONS.items() if re.fullmatch(pattern, key)), None)


@lru_cache(maxsize=1024)
def status_of(cells: tuple[str, ...]) -> Status:
    """One row's cells under `ReportColumns.statuses`. An order that is complete may have a preliminary report."""
    stages = [next((stage for stage, words in _STAGES.items() if re.search(words, cell)), None) for cell in cells]
    known = [stage for stage in stages if stage is not None]
    stage = (min(known) if min(known) < Stage.FINAL else max(known)) if known else None
    is_addendum = any(re.search("addend|supplement|&adt", cell) for cell in cells)
    sections = (section_of(cell) for cell in cells)
    section = next((name for name in sections if name not in (None, "report", "addendum", "preliminary")), None)
    return Status(stage, is_addendum, section)


def _text_columns(table: pd.DataFrame, source: Path) -> dict[str, str]:
    """The findings, impression and addenda. History and technique are no part of what a model learns from."""
    wanted, sections = (*DESCRIBING, "addendum", "preliminary"), {name: section_of(name) or "" for name in table}
    found = [name for name in table if sections[name] in wanted and _is_text(table[name])]
    whole = [name for name in found if sections[name] == "report"]
    stems = {"report"} if columns_headed(whole, ["report"]) else {split_number(name)[0] for name in whole}
    if len(stems) > 1:
        cause = f"has several columns that may be the report ({', '.join(whole)})"
        raise ManifestError(cause, "Choose with --report-column, repeated to join several.", source=source)
    kept = [name for name in found if name not in whole or split_number(name)[0] in stems]
    kept.sort(key=lambda name: (SECTIONS.index(sections[name]), *split_number(name)))
    return {name: sections[name] for name in kept}


def split_number(heading: str) -> tuple[str, int]:
    """`("reporttext", 2)` for `Report Text 2` or `Report Text (cont.)`, which go on from `Report Text`."""
    stem, continued, number = re.findall("^(.*?)(?:part|(cont|continued))?([0-9]{0,4})$", heading_key(heading))[0]
    return stem, int(number or 0) + 2 * bool(continued)


def _in_words(heading: str, cells: pd.Series) -> pd.Series:
    """A status column in lower case, with HL7's letters and yes/no flags spelt out."""
    cells = without_placeholders(cells).str.normalize("NFKC").str.lower()
    if flag := re.fullmatch(_FLAG, heading_key(heading)):
        values = finding_values(cells)
        is_set = (values == 1) | cells.str.fullmatch("[1-9][0-9]*").to_numpy(dtype=bool)
        yes, no = _FLAG_WORDS.get(flag[1], ("preliminary", "final"))
        return pd.Series("", index=cells.index, dtype=str).mask(values == 0, no).mask(is_set, yes)
    codes = set(cells.unique()) - {""}
    return cells.replace(_HL7_CODES) if codes <= _HL7_CODES.keys() and codes & {"p", "f", "rr"} else cells


def _is_numeric(cells: pd.Series) -> bool:
    """Whether most filled cells are numbers. A footer or a repeated header does not count against a column."""
    cells = without_placeholders(cells)
    return bool(cells[cells != ""].str.fullmatch(r"[0-9]{1,15}(?:[.,][0-9]+)?(?:[eE]\+?[0-9]+)?").mean() > 0.5)


def _is_text(cells: pd.Series) -> bool:
    """False for a blank column, a count, or a flag such as `Addendum` with Y and N."""
    return bool((finding_values(cells) == STRAY).any()) and not _is_numeric(cells)


def _is_prose(cells: pd.Series) -> bool:
    """Sentences end in a stop, unlike names and exam descriptions, or else are long."""
    cells = cells[cells.str.strip() != ""].head(200).str.strip()
    words = cells.str.count(r"\s+") + 1
    return bool((((words > 1) & cells.str.contains(r"[a-z]{3}\.$")) | (words >= _LONG_CELL_WORDS)).mean() > 0.5)
