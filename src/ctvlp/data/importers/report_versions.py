"""One report from the rows of a study: lines are joined, the last version is chosen, and addenda are appended."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import pandas as pd

from ctvlp.data.importers.report_columns import SECTIONS, ReportColumns, Stage, Status, split_number, status_of
from ctvlp.data.manifest.patients import without_placeholders
from ctvlp.data.tables.dates import date_readings
from ctvlp.reports import plain_text

T = TypeVar("T")

SEVERAL_REPORTS = "has several different reports"

_STARTS_AS_ADDENDUM = re.compile(
    r"\W*(?:(?:begin|start|report|final)\W+(?:of )?)?(?:addend(?:um|a)|correction|amendment)\b", re.I
)
_HAS_FINDINGS = re.compile(r"\bfindings\s*[:\]\n]|original report", re.I)
_HAS_IMPRESSION = re.compile(r"\b(?:impression|conclusion)s?\s*[:\]\n]", re.I)
_ATTESTS = re.compile(r"\b(?:agree|concur)\w* with\b[^.]{0,60}\b(?:prelim|resident|above|report|interpretation)", re.I)
_NARROWEST_CUT = 40
_WIDE_CUT = 250


class NoReport(Exception):
    """A study's rows do not make one report. The message is the reason why its scan is left out."""


class Version(NamedTuple):
    """One version of a report, or one addendum, and the table's rows that hold it."""

    text: str
    stage: Stage | None
    is_addendum: bool
    is_whole: bool
    """Whether it is a complete report: it has a heading for findings, or fills several columns."""
    rows: list[int]


class ReportAssembler:
    """Assembles reports from a table. The order of its rows matters only for undated addenda.

    Args:
        table: An export, with every cell as text.
        columns: Which of its columns holds what.
    """

    def __init__(self, table: pd.DataFrame, columns: ReportColumns) -> None:
        def numbers(name: str | None) -> list[float]:
            cells = table[name].str.strip().str.replace(",", ".") if name else pd.Series("", index=table.index)
            return pd.to_numeric(cells, errors="coerce").fillna(0).tolist()

        def cells(name: str | None) -> list[str]:
            return table[name].str.strip().tolist() if name else [""] * len(table)

        self.columns = columns
        texts = table[list(columns.texts)]
        self.texts = texts.mask(texts.apply(without_placeholders) == "", "").to_dict("list")
        self.lines = {name: numbers(columns.lines.get(name)) for name in columns.texts}
        words = zip(*(cells.tolist() for cells in columns.statuses.values()), strict=True)
        self.statuses = list(map(status_of, words)) or [Status()] * len(table)
        self.versions = numbers(columns.version)
        self.documents, self.exams = cells(columns.document), cells(columns.exam)
        times = date_readings(table[columns.time]) if columns.time else [pd.Series(pd.NaT, index=table.index)]
        self.times = [reading.astype("datetime64[s]").astype("int64").clip(lower=0).tolist() for reading in times]

    def assemble(self, rows: Sequence[int]) -> Version:
        """The report that these rows of one study make. Its `rows` start with those of the chosen version.

        Raises:
            NoReport: If they are ambiguous, or hold no report.
        """
        versions = [version for group in self._split(rows) for version in self._read(group) if version.text]
        if not versions:
            raise NoReport("its report is empty")
        if not (versions := [version for version in versions if version.stage != Stage.WITHDRAWN]):
            raise NoReport("its report was cancelled or withdrawn")
        reports = [version for version in versions if not version.is_addendum]
        addenda = [version for version in versions if version.is_addendum]
        addenda = [one for one in addenda if one.stage != Stage.PRELIMINARY] or addenda
        addenda = self._in_order(addenda) or sorted(addenda, key=lambda one: self.documents[one.rows[0]].zfill(20))
        corrections: list[Version] = []
        if addenda and addenda[0].is_whole and all(one.stage == Stage.PRELIMINARY for one in reports):
            report = addenda.pop(0)  # the final report, with its addendum in it
        elif reports:
            report, corrections = self._latest(reports)
        elif _HAS_IMPRESSION.search(addenda[0].text) or addenda[0].stage == Stage.CORRECTED:
            report = addenda.pop(0)
        else:
            raise NoReport("has an addendum, but not the report that it adds to")

        parts = [report.text]
        for addendum in (*corrections, *addenda):
            text = addendum.text
            for earlier in parts:  # many systems repeat the report above or below each addendum
                words = r"\s+".join(map(re.escape, earlier.split()))
                text = re.sub(words if len(earlier) > _NARROWEST_CUT else f"(?m)^{words}$", "", text, count=1).strip()
            if any(map(str.isalnum, text)):
                parts.append(text)
        added = [text if re.match("(?i)addendum:", text) else f"ADDENDUM: {text}" for text in parts[1:]]
        return report._replace(text="\n\n".join([report.text, *added]), rows=[*report.rows, *rows])

    def _split(self, rows: Sequence[int]) -> Iterable[list[int]]:
        """The rows of each version. Ids and times may differ by line, so they separate only rows that clash."""
        for group in _grouped(rows, lambda row: (*self.statuses[row][:2], self.versions[row])):
            keys: list[Callable[[int], Hashable]] = [self.documents.__getitem__, self.times[0].__getitem__]
            pending = [group]
            for key in keys if self.columns.lines else [*keys, int]:
                pending = [part for one in pending for part in (_grouped(one, key) if self._clash(one) else [one])]
            if any(map(self._clash, pending)):
                raise NoReport("has two texts for one line number, with the same status, version and report id")
            yield from pending

    def _clash(self, rows: list[int]) -> bool:
        """Whether two rows give different text for one line of one section."""
        seen: dict[Hashable, str] = {}
        return len(rows) > 1 and any(
            seen.setdefault((name, self.statuses[row].section, self.lines[name][row]), text) != text
            for name, section in self.columns.texts.items()
            if section != "addendum" or name in self.columns.lines
            for row in rows
            if (text := self.texts[name][row].strip())
        )

    def _read(self, rows: list[int]) -> Iterable[Version]:
        """One version, and the addenda in its columns."""
        stage, is_addendum, _ = self.statuses[rows[0]]
        pieces: defaultdict[tuple[str, str], dict[tuple[float, ...], str]] = defaultdict(dict)
        addenda: dict[str, int] = {}
        for name, section in self.columns.texts.items():
            stem, part = split_number(name)
            for row in rows:
                text = self.texts[name][row]
                if section == "addendum" and name not in self.columns.lines:
                    addenda.setdefault(plain_text(text).strip(), row)
                    continue
                lines = pieces[self.statuses[row].section or section, stem]
                place = self.lines[name][row], part
                lines[place] = lines.get(place) or text
        sections = [(section, _joined(lines)) for (section, _), lines in pieces.items()]
        if any(self.statuses[row].section for row in rows):
            sections.sort(key=lambda part: SECTIONS.index(part[0]))
        text = _with_headings([part for part in sections if part[0] not in ("addendum", "preliminary")])
        if not text and (text := _with_headings([part for part in sections if part[0] == "preliminary"])):
            stage = Stage.PRELIMINARY if stage is None else min(stage, Stage.PRELIMINARY)
        addenda |= {text: rows[0] for section, text in sections if section == "addendum"}
        filled = {section for section, text in sections if text} | {"addendum" for text in addenda if text}
        is_whole = len(filled - {"preliminary"}) > 1 or bool(_HAS_FINDINGS.search(text))
        yield Version(text, stage, is_addendum or bool(_STARTS_AS_ADDENDUM.match(text)), is_whole, rows)
        yield from (Version(text, stage, True, False, [row]) for text, row in addenda.items())

    def _latest(self, reports: list[Version]) -> tuple[Version, list[Version]]:
        """The last whole version, and the later ones that only correct or confirm it."""
        reports.sort(key=lambda one: (one.stage or 0, self._order(one, self.times[0])))
        reports = list({" ".join(one.text.split()): one for one in reports}.values())
        if len(reports) == 1:
            return reports[0], []
        has_stages = all(one.stage is not None for one in reports)
        stages = _grouped(reports, lambda one: one.stage) if has_stages else [reports]
        stages.sort(key=lambda group: group[0].stage or 0)
        corrections: list[Version] = []
        while True:
            if (versions := self._in_order(stages.pop())) is None:
                raise NoReport(SEVERAL_REPORTS)
            while versions:
                last = versions.pop()
                if not (versions or stages) or _replaces(last, (versions or stages[-1])[-1]):
                    return last, corrections
                corrections.insert(0, last)

    def _in_order(self, versions: list[Version]) -> list[Version] | None:
        """Oldest first, or None if the table does not settle that, or if they are reports of different exams."""
        if len({self.exams[one.rows[0]] for one in versions} - {""}) > 1:
            return None
        orders = []
        for times in self.times:
            ranked = {self._order(one, times): one for one in versions}
            orders.append([ranked[rank] for rank in sorted(ranked)])
        return orders[0] if len(orders[0]) == len(versions) and orders[0] == orders[-1] else None

    def _order(self, version: Version, times: list[int]) -> tuple[float, int]:
        return self.versions[version.rows[0]], max(times[row] for row in version.rows)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _replaces(later: Version, earlier: Version) -> bool:
    """False for a version that is only a remark: "I agree with the preliminary report", or a one-line correction."""
    if later.is_whole:
        return True
    if earlier.stage == Stage.PRELIMINARY:
        return not _ATTESTS.search(later.text)
    return 2 * len(later.text) >= len(earlier.text) and not earlier.is_whole


def _joined(by_place: dict[tuple[float, ...], str]) -> str:
    """Lines, or the pieces of a text that was cut at a fixed length, in the middle of words too."""
    pieces = [by_place[place] for place in sorted(by_place)]
    while pieces and not pieces[-1]:
        pieces.pop()
    width = len(pieces[0]) if pieces else 0
    is_cut = len(pieces) > 1 and all(len(piece) == width for piece in pieces[:-1]) and len(pieces[-1]) <= width
    # One cut shows no fixed length, so a break before a capital is then taken for the end of a line.
    is_line = len(pieces) == 2 and pieces[1][0].isupper() and not pieces[0][-1:].isupper()
    if is_cut and not is_line and width >= (_NARROWEST_CUT if len(pieces) > 3 else _WIDE_CUT):
        return plain_text("".join(pieces)).strip()
    if sum(piece.lstrip().startswith("{\\rtf") for piece in pieces) > 1:
        return "\n".join(plain_text(piece).strip() for piece in pieces).strip()
    return plain_text("\n".join(piece.strip() for piece in pieces)).strip()


def _with_headings(sections: list[tuple[str, str]]) -> str:
    """Join the parts of a report. A part gets a heading where it would otherwise run on from another section."""
    report = ""
    for section, text in sections:
        if not text or (" ".join(text.split()) in " ".join(report.split()) and _is_repeated(section, text, report)):
            continue
        is_context = section not in ("report", "findings", "impression", "preliminary")
        runs_on = bool(report) and (":" in report or not report.endswith("."))
        if (is_context or runs_on) and not re.match(rf"\W*{section}", text, re.I):
            text = f"{section.upper()}: {text}"
        report = f"{report}\n{text}" if report else text
    return report


def _is_repeated(section: str, text: str, report: str) -> bool:
    """Whether text that occurs in the report is that section of it, and not the same words in the history."""
    if section == "impression":
        return bool(_HAS_IMPRESSION.search(report)) or report == text
    return len(text) > _NARROWEST_CUT or bool(_HAS_FINDINGS.search(report)) or report == text
