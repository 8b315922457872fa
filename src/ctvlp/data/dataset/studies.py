"""`load_studies`: one or more manifests as a `DatasetDict`."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features, NamedSplit, Value

from ctvlp.data.checks.leaks import find_leaks
from ctvlp.data.checks.problems import Problem, problem, raise_or_warn
from ctvlp.data.manifest.columns import SPLITS, UNSPLIT, bytes_column, column_key, tidy_name
from ctvlp.data.manifest.findings import FINDING_CLASSES, OTHER_LABEL_CLASSES, UNKNOWN
from ctvlp.data.manifest.parsing import ParsedManifest, read_cohort
from ctvlp.data.manifest.patients import in_one_spelling
from ctvlp.data.manifest.sources import Source, open_source
from ctvlp.errors import ManifestError, did_you_mean
from ctvlp.reports import Vocabulary

logger = logging.getLogger(__name__)

_FIRST = ("volume", "report", "patient", "study", "split")


@dataclass
class Studies:
    """All rows of all sources, with whatever is wrong with them."""

    name: str
    table: pa.Table
    features: Features
    findings: list[str]
    other_labels: list[str]
    """The columns of 1s and 0s that are not findings."""
    problems: list[Problem]
    repeated: np.ndarray
    """Whether each row lists a file that an earlier row does."""

    def splits(self, tolerated: Sequence[str] = (), *, need_split: bool = True) -> DatasetDict:
        """Each split that has rows. Problems are raised first, but for those of the `tolerated` kinds.

        Rows with neither a split nor a patient are refused. With `need_split=False` they are returned under "unsplit",
        or under "train" if no row has a split, as `datasets.load_dataset` does.
        """
        if need_split and (unsplit := [found.message for found in self.problems if found.kind == UNSPLIT]):
            raise ManifestError("\n".join(unsplit))
        raise_or_warn([found for found in self.problems if found.kind not in tolerated])
        logger.info("Finding columns: %s", ", ".join(self.findings) or "none")
        present = pc.unique(self.table["split"]).to_pylist()
        if present == [UNSPLIT]:
            return DatasetDict(train=self.dataset())
        return DatasetDict({split: self.dataset(split) for split in (*SPLITS, UNSPLIT) if split in present})

    def dataset(self, split: str | None = None) -> Dataset:
        """One split's rows, or all of them."""
        if split is None:
            return self._wrap(self.table, None)
        chosen = pc.equal(self.table["split"], split)
        if any(pa.types.is_binary(column.type) or pa.types.is_nested(column.type) for column in self.table.schema):
            # Filtering would copy every embedded scan from its mapped file into memory.
            return self._wrap(self.table, split).select(np.flatnonzero(chosen.to_numpy()))
        return self._wrap(self.table.filter(chosen), split)

    def _wrap(self, table: pa.Table, split: str | None) -> Dataset:
        # Left to itself, Dataset would hash the whole table for a fingerprint.
        name = NamedSplit(split) if split else None
        return Dataset(table, DatasetInfo(features=self.features), name, fingerprint=uuid.uuid4().hex[:16])


def load_studies(
    source: Source | Sequence[Source],
    *,
    findings: Sequence[str] | None = None,
    seed: int = 0,
    require: Sequence[str] = ("volume",),
) -> DatasetDict:
    """Load a manifest, a `datasets` dataset, or a list of them, as one entry for each split that has rows.

    Args:
        source: The path of a table (CSV, TSV, JSON Lines, Parquet, xlsx), a DataFrame, a Dataset or a DatasetDict.
        findings: The finding columns. By default the sidecar's, or else the columns of 1s and 0s whose name a
            vocabulary knows or that `ctvlp label` wrote. `other_label_names` lists the remaining ones.
        seed: Decides the split of a table that has no `split` column, unless its sidecar has a `split_seed`.
        require: The columns that every source must have.

    Returns:
        Rows with `volume` (an absolute path), `report`, `patient`, `study` and `split`, and the table's other columns.
        Findings are 1, 0 or -1 for unknown, and `finding_names` lists them. No scan is opened.
        No split is drawn without patients: such a table comes back whole under "train", with a warning.

    Example:
        >>> data = load_studies("manifest.csv")
        >>> data["train"][0]["report"]
        'Mild emphysema. No nodule.'
    """
    return gather_studies(source, findings=findings, seed=seed, require=require).splits(need_split=False)


def gather_studies(
    source: Source | Sequence[Source],
    *,
    findings: Sequence[str] | None,
    require: Sequence[str],
    seed: int = 0,
    thorough: bool = False,
    called: Sequence[str] = (),
    vocabulary: Vocabulary | None = None,
    stored_run: bool = False,
) -> Studies:
    """What `load_studies` does, with its problems listed and not raised. A table that cannot be read still raises.

    Args:
        source: As for `load_studies`, as are `findings`, `require` and `seed`.
        thorough: Also warn of ids of one table that differ in punctuation or in leading zeros.
        called: Further names that count as findings, such as those a model was trained on.
        vocabulary: One whose names count as findings, beside the shipped vocabularies'.
        stored_run: Read as an unfinished run of format 1 or 2 did, so that it keeps its findings and its split: every
            column of 1s and 0s is a finding, and a row without a `patient` or `patient id` is split by its scan.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ManifestError("no manifest was given", "Give at least one.")
    if findings is not None:
        findings = list(map(tidy_name, [findings] if isinstance(findings, str) else findings))
    read = partial(read_cohort, called=called, vocabulary=vocabulary, stored_run=stored_run)
    cohorts = [read(open_source(one, number), findings, seed, require) for number, one in enumerate(sources, 1)]
    everywhere = ", ".join(cohort.source.name for cohort in cohorts)
    problems = [found for cohort in cohorts for found in cohort.problems]

    _spell_columns_alike(cohorts)
    labels = _merge_labels(cohorts, findings, everywhere, problems)
    finding_keys = {column_key(name) for cohort in cohorts for name in cohort.findings}
    others = [name for name in labels if column_key(name) not in finding_keys]
    ids = _qualify_ids(cohorts)
    columns = _merge_columns(cohorts, labels, others)
    table = pa.table({name: values for name, (values, _) in columns.items()})
    embedded = columns.get(bytes_column("volume"), [None])[0]
    leaks, repeated = find_leaks(ids, embedded, everywhere, thorough=thorough)
    features = Features({name: feature for name, (_, feature) in columns.items()})
    found = [name for name in labels if name not in others]
    return Studies(everywhere, table, features, found, others, problems + leaks, repeated)


def _spell_columns_alike(cohorts: list[ParsedManifest]) -> None:
    """`Site` in one manifest and `site` in another are one column."""
    first: dict[str, str] = {}
    for one in cohorts:
        names = {name: first.setdefault(column_key(name), name) for name in (*one.frame, *one.source.typed)}
        one.frame = one.frame.rename(columns=names)
        one.source.typed = {names[name]: column for name, column in one.source.typed.items()}


def _merge_labels(
    cohorts: list[ParsedManifest], asked: Sequence[str] | None, source: str, problems: list[Problem]
) -> dict[str, np.ndarray]:
    """Each label over all rows, under its first spelling; unknown in the manifests that lack it."""
    keyed = [{column_key(name): values for name, values in cohort.labels.items()} for cohort in cohorts]
    names: dict[str, str] = {}
    for name in [name for cohort in cohorts for name in cohort.labels] if asked is None else asked:
        names.setdefault(column_key(name), name)

    merged = {}
    for key, name in names.items():
        if not any(key in found for found in keyed):
            columns = [column for one in cohorts for column in one.source.frame]
            remedy = did_you_mean(name, columns) or "Add the column, or leave the finding out."
            problems.append(problem("error", "unknown-finding", source, f"no finding column is named {name!r}", remedy))
            continue
        parts = []
        for cohort, found in zip(cohorts, keyed, strict=True):
            parts.append(found[key] if key in found else np.full(len(cohort.frame), UNKNOWN))
            for other in [column for column in cohort.frame if column_key(column) == key]:
                kept = f"{other} (not a finding)"
                cohort.frame = cohort.frame.rename(columns={other: kept})
                cause = f"{other!r} is a finding in another manifest but not in this one"
                remedy = f"It counts as unknown here, and is kept as {kept!r}."
                problems.append(problem("warning", "mixed-column", cohort.source.name, cause, remedy))
        merged[name] = np.concatenate(parts).astype(np.int64)
    return merged


def _qualify_ids(cohorts: list[ParsedManifest]) -> pd.DataFrame:
    """Prefix each manifest's ids with its name, if there are several; and gather what `find_leaks` compares."""
    first: dict[str, str] = {}
    declared = [first.setdefault(column_key(name := one.source.sidecar.get("cohort", "")), name) for one in cohorts]
    for shared in {name for name in declared if name and declared.count(name) > 1}:
        frames = [cohort.frame for cohort, name in zip(cohorts, declared, strict=True) if name == shared]
        for column in ("patient", "study"):
            ids = iter(in_one_spelling(pd.concat([frame[column] for frame in frames], ignore_index=True)).tolist())
            for frame in frames:
                frame[column] = list(islice(ids, len(frame)))
    parts = []
    for cohort, name, prefix in zip(cohorts, declared, _prefixes(cohorts, declared), strict=True):
        frame = cohort.frame
        drawn_apart = (cohort.drawn_as != "") & (cohort.drawn_as != frame["patient"])
        written = frame["patient"].where(cohort.named | cohort.stated, "")
        facts = {"id": written, "written": written.mask(drawn_apart, cohort.drawn_as), "drawn_apart": drawn_apart}
        if len(cohorts) > 1:
            local = f"{prefix}/"
            shared = f"{name}/" if name else local
            frame["patient"] = (shared + frame["patient"]).where(cohort.named, local + frame["patient"])
            frame["study"] = (shared + frame["study"]).where(cohort.stated, local + frame["study"])
        part = frame[["volume", "patient", "study", "split"]].assign(series=frame.get("series", ""), **facts)
        part["split"] = part["split"].mask(part["split"] == UNSPLIT, "")
        parts.append(part.assign(origin=cohort.source.name, cohort=name))
    return pd.concat(parts, ignore_index=True)


def _prefixes(cohorts: list[ParsedManifest], taken: list[str]) -> list[str]:
    paths = [Path(cohort.source.name) for cohort in cohorts]
    for names in ([path.stem for path in paths], [cohort.source.folder.name for cohort in cohorts]):
        if len(set(names) - set(taken)) == len(names):
            return names
    return [f"{path.stem} ({number})" for number, path in enumerate(paths, 1)]


def _merge_columns(
    cohorts: list[ParsedManifest], labels: dict[str, np.ndarray], others: list[str]
) -> dict[str, tuple[pa.ChunkedArray, Any]]:
    finding_keys = set(map(column_key, labels))
    names = dict.fromkeys([*_FIRST, *(name for cohort in cohorts for name in (*cohort.frame, *cohort.source.typed))])
    columns = {name: _merge_column(cohorts, name) for name in names if column_key(name) not in finding_keys}
    for name, values in labels.items():
        classes = OTHER_LABEL_CLASSES if name in others else FINDING_CLASSES
        columns[name] = pa.chunked_array([values]), ClassLabel(names=classes)
    return columns


def _merge_column(cohorts: list[ParsedManifest], name: str) -> tuple[pa.ChunkedArray, Any]:
    """A column keeps its dataset's type if all sources that have it agree on that; otherwise it is text."""
    typed = [cohort.source.typed.get(name) for cohort in cohorts if name in cohort.frame or name in cohort.source.typed]
    first = typed[0]
    if (
        first
        and getattr(first[1], "names", None) not in (FINDING_CLASSES, OTHER_LABEL_CLASSES)  # it would pass for labels
        and all(other and other[1] == first[1] for other in typed)
    ):
        kind, feature = first[0].type, first[1]
        parts = [one.source.typed.get(name, [pa.nulls(len(one.frame), kind)])[0] for one in cohorts]
    else:
        kind, feature = pa.large_string(), Value("large_string")
        parts = [
            pa.array(one.frame[name], kind) if name in one.frame else pa.repeat(pa.scalar("", kind), len(one.frame))
            for one in cohorts
        ]
    return pa.chunked_array([chunk for part in parts for chunk in getattr(part, "chunks", [part])], kind), feature
