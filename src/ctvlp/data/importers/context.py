"""What every importer needs: the files under its root, its tables, and a record of what it left out."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.manifest.columns import SPLITS, column_key, printable, require_distinct
from ctvlp.data.manifest.patients import patient_draws, plain_ids
from ctvlp.data.tables.io import read_table
from ctvlp.errors import ManifestError

NIFTI = r"\.nii(?:\.gz)?"
SCAN_SUFFIX = rf"(?:{NIFTI}|\.nrrd|\.nhdr|\.mh[ad]|\.np[yz])"
NOT_DOWNLOADED = "listed, but not downloaded"
NOT_LISTED = "on disk, but not in the dataset's tables"


@dataclass
class Imported:
    """A manifest, with the names of what was left out of it by reason, and what else its user should know."""

    frame: pd.DataFrame
    sidecar: dict[str, Any]
    left_out: dict[str, list[str]]
    notes: list[str]


@dataclass
class ImportContext:
    """One import in progress."""

    root: Path
    progress: Progress | None = None
    sidecar: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _listing: list[tuple[str, list[str]]] | None = None

    def leave_out(self, reason: str, names: Iterable[str]) -> None:
        if names := list(names):
            self.left_out.setdefault(reason, []).extend(names)

    def drop(self, rows: pd.DataFrame, where: Any, reason: str) -> pd.DataFrame:
        """`rows` without those where `where` holds, which are recorded by their `name`."""
        where = np.asarray(where, dtype=bool)
        self.leave_out(reason, rows["name"][where].tolist())
        return rows[~where]

    def refusal(self, cause: str, remedy: str = "") -> ManifestError:
        """An error about the root, which says what was left out."""
        reasons = "; ".join(f"{reason} ({len(names)}, such as {names[0]})" for reason, names in self.left_out.items())
        return ManifestError(cause, f"{remedy} Left out: {reasons}.".strip() if reasons else remedy, source=self.root)

    def counting(self, items: Sequence[Any]) -> Iterator[Any]:
        for done, item in enumerate(items, 1):
            yield item
            if self.progress:
                self.progress(done, len(items))

    def folders(self) -> list[tuple[str, list[str]]]:
        """Each folder under the root with its files' names. The disk is walked once."""
        if self._listing is None:
            self._listing = list(self._walk())
        return self._listing

    def files(self, pattern: str) -> list[str]:
        """The paths of the files whose whole name matches, in any case."""
        matches = re.compile(pattern, re.IGNORECASE | re.DOTALL).fullmatch
        return [f"{folder}/{name}" for folder, names in self.folders() for name in names if matches(name)]

    def find(self, pattern: str) -> str | None:
        """The matching file nearest the root; of several there, the last by name, which is the latest by date."""
        return max(self.files(pattern), key=lambda path: (-path.count("/"), path), default=None)

    def require(self, pattern: str, expected: str) -> str:
        if path := self.find(pattern):
            return path
        raise self.refusal(f"has no {expected}", "Download it, or give the dataset's top folder.")

    def scans(self, pattern: str, expected: str) -> pd.DataFrame:
        """The downloaded files that match: their path in `volume`, and in `name` their name without its suffix."""
        paths = self.files(pattern)
        if not paths:
            raise self.refusal(f"has no scans like {expected}", "Check the layout and the folder.")
        rows = pd.DataFrame({"volume": paths}, dtype=str)
        rows["name"] = base_names(rows["volume"])
        return self.drop(rows, list(map(_is_placeholder, paths)), "a Git LFS pointer, not the scan")

    def join(self, table: pd.DataFrame, scans: pd.DataFrame) -> pd.DataFrame:
        """The table's rows that have a scan of their `name`, in order. Case counts only to tell two scans apart."""
        lower = scans["name"].drop_duplicates().pipe(lambda names: names.set_axis(names.str.lower()))
        spelled = table["name"].str.lower().map(lower[~lower.index.duplicated(keep=False)])
        table = table.assign(name=spelled.astype(str).where(spelled.notna(), table["name"].to_numpy()))
        table = self.drop(table, table["name"].duplicated(), "listed again")
        scans = self.drop(scans, scans["name"].duplicated(), "a second file of the same name")
        self.drop(scans, ~is_in(scans["name"], table["name"]), NOT_LISTED)
        return self.drop(table, ~is_in(table["name"], scans["name"]), NOT_DOWNLOADED).merge(scans, on="name")

    def without_leaks(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A patient whom the dataset puts in two splits stays in the later one, so the test set is as published."""
        rank = rows["split"].map({name: index for index, name in enumerate(SPLITS)})
        return self.drop(rows, rank < rank.groupby(rows["patient"]).transform("max"), "its patient is in a later split")

    def hold_out(self, rows: pd.DataFrame, share: float) -> pd.DataFrame:
        """Move a share of the training patients to validation, by a hash of their id, whatever else is downloaded."""
        if not 0 <= share < 1:
            raise ManifestError(f"the validation share cannot be {share}", "Give a fraction, such as 0.05.")
        codes, patients = pd.factorize(rows["patient"])
        training = (rows["split"] == "train").to_numpy()
        held = training & (patient_draws(patients.tolist())[codes] < share)
        if share and training.any():
            self.notes.append(
                f"{share:.0%} of training patients are held out for validation, by a hash of their id."
                + ("" if held.any() else " None of those is downloaded; raise --validation to have some.")
            )
        self.sidecar["validation_share"] = share
        return rows.assign(split=rows["split"].mask(held, "validation"))

    def _walk(self) -> Iterator[tuple[str, list[str]]]:
        """Folders and their files, in a fixed order, except hidden ones and those that cannot be followed or named."""
        if self.root.is_file():  # an archive
            yield self.root.parent.as_posix(), [self.root.name]
            return
        pending = [str(self.root)]
        while pending:
            folder, below, names = pending.pop(), [], []
            try:
                entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX"))]
            except OSError as error:
                cause = f"cannot be listed ({error.strerror})"
                raise ManifestError(cause, "Check its permissions.", source=folder) from None
            for entry in sorted(entries, key=lambda entry: entry.name):
                if reason := _flaw(entry):
                    self.leave_out(reason, [printable(os.path.relpath(entry.path, self.root))])
                elif entry.is_dir():
                    below.append(entry.path)
                else:
                    names.append(entry.name)
            pending += reversed(below)
            yield folder.replace(os.sep, "/"), names


def _flaw(entry: os.DirEntry[str]) -> str | None:
    if printable(entry.name) != entry.name:
        return "its name is not UTF-8; rename it"
    if entry.is_symlink():
        if not os.path.exists(entry.path):  # noqa: PTH110 (it never raises)
            return "a link that leads nowhere"
        link = Path(entry.path)
        if entry.is_dir() and any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents):
            return "a link back to a folder above it"
    return None if entry.is_dir() or entry.is_file() else "not a file or a folder"


def read_columns(path: StrPath, *required: str, optional: Sequence[str] = ()) -> pd.DataFrame:
    """A whole table, with the named columns under these spellings, without outer spaces, and `12` for an id `12.0`."""
    wanted = {column_key(name): name for name in (*required, *optional)}
    table = read_table(path, expect=list(wanted.values()))
    require_distinct([name for name in table.columns if column_key(name) in wanted], path)
    table = table.rename(columns=lambda name: wanted.get(column_key(name), name))
    if absent := [name for name in required if name not in table]:
        remedy = f"Expected {', '.join(required)}; its header reads {', '.join(table.columns[:12])}."
        raise ManifestError(f"has no column {absent[0]!r}", remedy, source=path)
    cells = {name: table[name].str.strip() for name in wanted.values() if name in table}
    return table.assign(**cells | {name: plain_ids(cells[name]) for name in cells if name.lower().endswith("id")})


def base_names(paths: pd.Series) -> pd.Series:
    """File names without their folder and their suffix."""
    names = paths.str.strip().str.replace(r"(?s)^.*[/\\]", "", regex=True)
    return names.str.replace(rf"(?i)(?:{NIFTI}|\.np[yz])$", "", regex=True)


def is_in(values: pd.Series, others: Collection[str]) -> np.ndarray:
    """`Series.isin`, which is many times slower for a long list of text."""
    return values.astype(object).isin(others).to_numpy()


def _is_placeholder(path: str) -> bool:
    try:
        return 0 < os.stat(path).st_size < 200 and Path(path).read_bytes().startswith(b"version https://git-lfs")  # noqa: PTH116
    except OSError:
        return True
