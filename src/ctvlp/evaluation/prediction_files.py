"""Tables of predictions: the one that `evaluate` writes, other systems', and the VLM3D challenge's JSON."""

import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset, concatenate_datasets

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.data.manifest.columns import MISSING, class_key, column_key
from ctvlp.data.manifest.io import folder_of, with_absolute_paths, written_paths
from ctvlp.data.manifest.patients import plain_ids
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.data.tables.io import read_table, text_frame, write_table
from ctvlp.errors import ManifestError
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.predictions import CLASSES_SUFFIX, Predictions, Spelling, find_column, sources_of
from ctvlp.evaluation.text import export_pairs
from ctvlp.inference.drafts import DRAFT_MARK
from ctvlp.reports import CT_RATE_FINDINGS

REPORT_COLUMN = "generated_report"
REPORT_COLUMNS = (REPORT_COLUMN, "generated_text")
CT_CLIP_SCORES, CT_CLIP_NAMES = "predicted_weights.npz", "accessions.txt"
_CLASS_PREFIX = "class: "
ID_COLUMNS = ("volume", "VolumeName", "study", "accession", "AccessionNo", "NoteAcc_DEID", "id")
_NUMBERED = r"(?i)(?:(?:emb|embedding|dim|feat|feature)[_ ]?)?(\d+)"
_SCAN_SUFFIX = r"(?i)\.(?:nii(?:\.gz)?|np[yz]|nrrd|nhdr|mh[ad]|dcm)$"
_VLM3D_NAME = "input_image_name"


def write_predictions(systems: Sequence[Predictions], cohort: Cohort, folder: Path) -> None:
    """The files that describe single scans: predictions.csv, left_out.csv, `vlm3d/` and `pairs/`."""
    tables, are_several = [], len(systems) > 1
    for number, system in enumerate(systems, 1):
        table = _table_of(system, cohort)
        tables.append(table.assign(model=system.name) if are_several else table)
        subfolder = re.sub(r"\W+", "-", f"{number} {system.name}")[:64] if are_several else ""
        submissions = {"predictions.json": table.drop(columns=REPORT_COLUMN, errors="ignore")}
        if system.reports:
            submissions["reports.json"] = table.iloc[cohort.reported]
            export_pairs(system.reports, system.references, folder / "pairs" / subfolder)
        for name, part in submissions.items():
            with suppress(ManifestError):  # the system's results or the files' names do not suit the challenge
                write_vlm3d(part, folder / "vlm3d" / subfolder / name)
    write_table(pd.concat(tables, ignore_index=True), folder / "predictions.csv")
    if cohort.left_out is not None and len(cohort.left_out):
        write_table(cohort.left_out, folder / "left_out.csv")


def _table_of(system: Predictions, cohort: Cohort) -> pd.DataFrame:
    """A row for each scan. `read_predictions` reads it back."""
    parts = [cohort.ids]
    for task, scored in system.scored.items():
        prefix = _CLASS_PREFIX if task.endswith(CLASSES_SUFFIX) else ""
        parts.append(pd.DataFrame(scored.scores, columns=[prefix + name for name in scored.names]))
    if system.reports is not None:
        parts.append(pd.DataFrame({REPORT_COLUMN: system.reports}, index=cohort.reported))
    if system.masks is not None:
        masks = system.masks.pivot(index="row", columns="label")
        parts.append(masks.set_axis([f"{label} {value}" for value, label in masks.columns], axis=1))
    return pd.concat(parts, axis=1).assign(notes=cohort.scan_notes or "")


def read_predictions(name: str, source: StrPath | pd.DataFrame, cohort: Cohort, taken: list[str]) -> list[Predictions]:
    """The system in a table, VLM3D's JSON or CT-CLIP's output; or each `model` and `seed`. Names avoid `taken`."""
    path = Path("table") if isinstance(source, pd.DataFrame) else Path(source).expanduser()
    stem = path.stem
    if isinstance(source, pd.DataFrame):
        table = text_frame(source)
    elif path.is_dir() or path.suffix.lower() == ".npz":
        table, stem = _read_ct_clip(path), (path if path.is_dir() else path.parent).absolute().name
    elif path.suffix.lower() == ".json" and path.is_file() and _VLM3D_NAME.encode() in read_utf8(path):
        table = _read_vlm3d(path)
    else:
        table = read_table(path, expect=[*ID_COLUMNS, *cohort.labels, "embedding"])
    model, seed, stem = _column(table, ["model"], path), _column(table, ["seed"], path), name or stem
    runs = table[model].str.strip() if model else pd.Series(stem, table.index)
    if seed:
        runs += (" seed " + plain_ids(table[seed].str.strip())).where(table[seed].str.strip() != "", "")
    systems: list[Predictions] = []
    for given, lines in table.groupby(runs, sort=False) if model or seed else [(stem, table)]:
        names = [*taken, *(system.name for system in systems)]
        choices = (f"{given or stem} ({number})" if number > 1 else str(given or stem) for number in range(1, 10**6))
        system = Predictions(next(one for one in choices if one not in names), "predictions")
        # With several systems, each leaves the others' columns blank.
        _fill(system, lines.loc[:, (lines != "").any()] if model else lines, cohort, path)
        if system.scored or system.reports is not None or system.vectors is not None:
            systems.append(system)
    if not systems:
        wanted = ", ".join([*cohort.labels, *cohort.classes, REPORT_COLUMN, "embedding"])
        cause = f"has nothing to measure; its columns are {', '.join(table.columns[:12])}"
        raise ManifestError(cause, f"Name its columns as the manifest does: {wanted}.", source=path)
    return systems


def _fill(system: Predictions, table: pd.DataFrame, cohort: Cohort, path: Path) -> None:
    count, lines = len(cohort.rows), _lines_for(table, cohort.with_validation, cohort, path)
    if (absent := np.flatnonzero(lines[:count] < 0)).size:
        cause = f"has no line for {len(absent):,} of the {count:,} scans, such as {cohort.table['volume'][absent[0]]}"
        remedy = "Systems are compared on the same scans. Add the lines, or take those scans out of the manifest."
        raise ManifestError(cause, remedy, source=path)

    def numbers(columns: dict[str, str], is_needed: np.ndarray) -> tuple[pd.DataFrame, bool]:
        values = pd.DataFrame({name: _numbers(table[column], path)[lines] for name, column in columns.items()})
        values.loc[lines < 0] = np.nan
        if len(blank := np.argwhere(values.iloc[:count].isna().to_numpy() & is_needed)):
            row, place = blank[0]
            cause = f"has no score for {values.columns[place]!r} in row {table.index[lines[row]] + 1}"
            raise ManifestError(cause, "Fill it in: leaving out the hard scans would raise the figures.", source=path)
        low, high = values.min().min(), values.max().max()
        are_logits = bool(low < 0 or high > 100)
        if are_logits or high > 1:
            scale = "log-odds" if are_logits else "percentages"
            system.warn(f"The scores of {system.name} are not all from 0 to 1, so they are read as {scale}.")
        return values / 100 if high > 1 and not are_logits else values, are_logits

    if sources := sources_of(cohort, table.columns, path):
        used = list(dict.fromkeys(column for parts in sources.values() for column in parts))
        is_known = {name: cohort.truth([name])[:, 0] >= 0 for name in sources}
        needed = [np.any([is_known[name] for name, parts in sources.items() if column in parts], 0) for column in used]
        system.add_findings("classification", cohort, *numbers(dict(zip(used, used, strict=True)), np.array(needed).T))
    # Classes such as `ER` and `ER-` differ only by what a column's name may drop.
    key = column_key if len(set(map(column_key, cohort.classes))) == len(cohort.classes) else class_key
    classes = {name: col for name in cohort.classes if (col := _column(table, [_CLASS_PREFIX + name, name], path, key))}
    if len(classes) > 1:
        values, are_logits = numbers(classes, (cohort.table["class"] != "").to_numpy()[:, None])
        system.add_classes("classification", cohort, values.fillna(0), are_logits)
    if cohort.reports and (column := _column(table, REPORT_COLUMNS, path)):
        system.reports = [text.removeprefix(DRAFT_MARK).lstrip() for text in table[column].iloc[lines[cohort.reported]]]
    if (vectors := _vectors(table.drop(columns=list(classes.values())), "embedding", path)) is not None:
        _add_vectors(system, vectors, table, cohort, path)


def _add_vectors(system: Predictions, vectors: np.ndarray, table: pd.DataFrame, cohort: Cohort, path: Path) -> None:
    parts = [cohort.with_validation, *([] if cohort.training is None else [cohort.training])]
    lines, count = _lines_for(table, concatenate_datasets(parts), cohort, path), len(cohort.with_validation)
    known, training = np.split(np.where(lines[:, None] < 0, np.nan, vectors[lines]), [count])
    texts = _vectors(table, "report_embedding", path)
    texts = None if texts is None or not cohort.reports else texts[lines[cohort.reported]]
    is_lacking = np.isnan(known[: len(cohort.rows)]).any()
    if is_lacking or (texts is not None and (np.isnan(texts).any() or texts.shape[1] != known.shape[1])):
        remedy = "Give one to each evaluated scan and, under `report_embedding`, each report."
        raise ManifestError("lacks an embedding, or has them in two sizes", remedy, source=path)
    system.add_vectors(known, cohort)
    system.kind, system.texts = system.kind if system.scored else "embeddings", texts
    system.training_vectors = training if cohort.labels and np.isfinite(training).any() else None


def _vectors(table: pd.DataFrame, name: str, path: Path) -> np.ndarray | None:
    """Unit vectors (lines, dim) from a column of lists, or for scans from numbered columns. NaN for a blank line."""
    places = {one: int(found[1]) for one in table if name == "embedding" and (found := re.fullmatch(_NUMBERED, one))}
    numbered = sorted(places, key=places.__getitem__)
    if column := _column(table, [name], path):
        cells = table[column].str.strip("[]() \t\n\xa0")
        # Commas separate the numbers, unless spaces or semicolons do. Then they may be decimal commas.
        cells = cells.str.replace(r",?\s+|;\s*" if cells.str.contains(r"[\s;]").any() else ",", " ", regex=True)
    elif len(numbered) > 1:
        cells = table[numbered[0]].str.cat(table[numbered[1:]], sep=" ").str.strip()
    else:
        return None
    size = len(max(cells, key=len).split()) or 1
    vectors = np.full((len(cells), size), np.nan, np.float32)
    for vector, (row, cell) in zip(vectors, cells.items(), strict=True):
        if cell.lower() not in MISSING:
            with suppress(ValueError):
                vector[:] = np.array(cell.replace(",", ".").replace("−", "-").split(), float).reshape(size)
            if not np.isfinite(vector).all():
                remedy = f"Give every row as many finite numbers, such as {size}, with none left out."
                raise ManifestError(f"the {name} in row {row + 1} is {cell[:40]!r}…", remedy, source=path)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _column(table: pd.DataFrame, names: Sequence[str], path: Path, key: Spelling = column_key) -> str | None:
    return next(filter(None, (find_column(table.columns, name, path, key) for name in names)), None)


def _numbers(cells: pd.Series, path: Path) -> np.ndarray:
    text = cells.str.strip().str.replace("−", "-", regex=False).str.replace(",", ".", regex=False)
    values = pd.to_numeric(text.str.removesuffix("%").str.strip(), errors="coerce").to_numpy(np.float64)
    if (stray := np.flatnonzero(~np.isfinite(values) & ~text.str.lower().isin(list(MISSING)))).size:
        cause = f"the column {cells.name!r} holds {cells.iloc[stray[0]][:40]!r} in row {cells.index[stray[0]] + 1}"
        raise ManifestError(cause, "Give a number for each scan, higher where the finding is likelier.", source=path)
    return np.where(text.str.endswith("%"), values / 100, values)


def scan_ids(
    table: pd.DataFrame, rows: Dataset, manifests: Sequence[StrPath], path: Path, first: int | None = None
) -> tuple[pd.Series, pd.Series]:
    """An id for each line and each row: paths, file names or studies, whichever join most of the `first` rows."""
    if not (column := _column(table, ID_COLUMNS, path)):
        remedy = "Add a `volume` column with each scan's path or file name, or a `study` column."
        raise ManifestError(f"names no scans; its columns are {', '.join(table.columns[:12])}", remedy, source=path)
    ids = written_paths(table[column])
    volumes, studies = pd.Series(rows["volume"][:], dtype=str), pd.Series(rows["study"][:], dtype=str)
    folders = [folder_of(path), *map(folder_of, manifests)]
    ways = [(with_absolute_paths(pd.DataFrame({"volume": ids}), folder)["volume"], volumes) for folder in folders]
    # A name that several files share, such as image.nii.gz, identifies no scan.
    names = _file_names(volumes)
    ways.append((_file_names(ids), names.where(volumes.groupby(names).transform("nunique") == 1, volumes)))
    if (series := _column(table, ["series"], path)) and "series" in rows.column_names:
        in_table, in_rows = table[series].str.strip(), pd.Series(rows["series"][:], dtype=str)
        ways = [(given + "|" + in_table, wanted + "|" + in_rows) for given, wanted in ways]
    ways += [(ids, studies), (plain_ids(ids), plain_ids(studies))]
    if len(manifests) > 1:
        ways.append((plain_ids(ids), plain_ids(studies.str.partition("/")[2])))
    return max(ways, key=lambda way: way[1].iloc[:first].isin(set(way[0])).sum())


def _file_names(paths: pd.Series) -> pd.Series:
    return paths.str.rstrip("/").str.replace(r"^.*/", "", regex=True).str.replace(_SCAN_SUFFIX, "", regex=True)


def _lines_for(table: pd.DataFrame, rows: Dataset, cohort: Cohort, path: Path) -> np.ndarray:
    """For each of `rows`, which start with the cohort's, its line in the table or -1."""
    given, wanted = scan_ids(table, rows, cohort.manifests, path, len(cohort.rows))
    lines: dict[str, list[int]] = defaultdict(list)
    for line, key in enumerate(given):
        lines[key].append(line)
    for key, scans in Counter(wanted).items():
        if len(lines[key]) not in (0, 1, scans):  # a study's one line serves all its scans; or they take one each
            remedy = "Give each scan one line, under its path as the manifest has it."
            raise ManifestError(f"has {len(lines[key])} lines for {key}, which is {scans} scan(s)", remedy, source=path)
    turns = wanted.groupby(wanted).cumcount()
    choices = [lines[key] or [-1] for key in wanted]
    return np.array([found[turn % len(found)] for found, turn in zip(choices, turns, strict=True)])


def _read_ct_clip(path: Path) -> pd.DataFrame:
    path = path / CT_CLIP_SCORES if path.is_dir() else path
    # Its scripts join folder and name without a slash, so both names may have the same prefix.
    prefix = path.name.removesuffix(CT_CLIP_SCORES) if path.name.endswith(CT_CLIP_SCORES) else ""
    listing = path.with_name(prefix + CT_CLIP_NAMES)
    remedy = f"Give the folder where CT-CLIP wrote {CT_CLIP_SCORES} and {CT_CLIP_NAMES}, or a table."
    try:
        with path.open("rb") as file:
            scores = np.load(file, allow_pickle=False)["data"].astype(np.float64)
        names = [line.strip() for line in read_utf8(listing).decode("utf-8-sig").splitlines() if line.strip()]
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise ManifestError(f"is not CT-CLIP's output ({error})", remedy, source=path) from None
    shape = len(names), len(CT_RATE_FINDINGS)
    if scores.shape[:1] != shape[:1] or scores.size != shape[0] * shape[1]:
        cause = f"holds {' × '.join(map(str, scores.shape))} scores, for {shape[0]} names and {shape[1]} findings"
        raise ManifestError(cause, remedy, source=path)
    return pd.DataFrame(scores.reshape(shape).astype(str), columns=list(CT_RATE_FINDINGS)).assign(volume=names)


def _read_vlm3d(path: Path) -> pd.DataFrame:
    """A submission as a table of text: a container's file, the platform's wrapping of it, or its bare list."""
    text = read_utf8(path)
    try:
        items = json.loads(text)
        if isinstance(items, list) and "outputs" in items[0]:
            items = items[0]["outputs"][0]["value"]
        if isinstance(items, dict):
            items = items.get("predictions") or items["generated_reports"]
        lines = [
            {"volume": item[_VLM3D_NAME], **item.get("probabilities", {})}
            | ({REPORT_COLUMN: item["report"]} if "report" in item else {})
            for item in items
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        expected = f"a list, each with `{_VLM3D_NAME}` and `probabilities` or `report`"
        remedy = f"Give `predictions` or `generated_reports`: {expected}."
        raise ManifestError(f"is not a VLM3D submission ({error!r})", remedy, source=path) from None
    return text_frame(pd.DataFrame(lines))


def write_vlm3d(table: StrPath | pd.DataFrame, path: StrPath) -> None:
    """Write one model's results as a submission to the VLM3D challenge (forithmus/VLM3D-Dockers).

    Args:
        table: From `ctvlp classify`, `report` or `evaluate`: `volume`, and CT-RATE's 18 findings or else reports.
        path: A new JSON file.

    Example:
        >>> write_vlm3d(pd.DataFrame({"volume": ["a.mha"], "generated_text": ["No emphysema."]}), "results.json")
    """
    source = None if isinstance(table, pd.DataFrame) else table
    rows = text_frame(table) if isinstance(table, pd.DataFrame) else read_table(table)
    if "volume" not in rows or (names := _file_names(rows["volume"])).duplicated().any():
        cause = "needs a `volume` column in which no two files have one name"
        raise ManifestError(cause, "Give one model's results, and rename such scans.", source=source)
    columns = {name: find_column(rows.columns, name, source) for name in CT_RATE_FINDINGS}
    if report := next((name for name in REPORT_COLUMNS if name in rows), None):
        title, kind, listed, key = "Generated reports", "Report generation", "generated_reports", "report"
        values = rows[report].str.removeprefix(DRAFT_MARK).str.lstrip()
        is_usable = rows["error"].eq("") if "error" in rows else pd.Series(True, rows.index)
    elif lacking := [name for name, column in columns.items() if column is None]:
        cause = f"has neither reports nor a score for {', '.join(lacking)}"
        raise ManifestError(cause, "The challenge needs all of CT-RATE's 18 findings.", source=source)
    else:
        title, kind, listed = "Generated probabilities", "Abnormality Classification", "predictions"
        scores = pd.DataFrame({name: pd.to_numeric(rows[column], "coerce") for name, column in columns.items()})
        key, values = "probabilities", scores.to_dict("records")
        is_usable = ((scores >= 0) & (scores <= 1)).all(axis=1)
    if not is_usable.all():
        cause = f"has no report, or no scores from 0 to 1, for {names[~is_usable].iloc[0]}"
        raise ManifestError(cause, "The challenge needs every scan. Run the model with --force.", source=source)
    items = [{_VLM3D_NAME: name, key: value} for name, value in zip(names, values, strict=True)]
    content = {"name": title, "type": kind, listed: items, "version": {"major": 1, "minor": 0}}
    with atomic_path(path, private=True) as partial:
        partial.write_text(json.dumps(content, indent=2), encoding="utf-8")
