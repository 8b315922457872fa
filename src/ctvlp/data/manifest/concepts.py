"""The concepts of a table's reports, before any training."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.manifest.io import read_manifest
from ctvlp.data.manifest.patients import identities, stated_splits
from ctvlp.errors import ManifestError, ReportError, warn
from ctvlp.reports import descriptive_text
from ctvlp.reports.concepts import Concepts, mine_concepts
from ctvlp.reports.concepts.mining import MIN_PATIENTS


def named_patients(rows: Mapping[str, Sequence[str]]) -> list[str]:
    """Each row's patient, from the columns of `load_studies`; blank where its study or its scan stands in for one."""

    def is_named(patient: str, volume: str) -> bool:
        name = PurePath(patient.partition(" series ")[0]).name
        return not name.startswith("study ") and name != PurePath(volume).name

    blank = [""] * len(rows["report"])
    pairs = zip(rows.get("patient", blank), rows.get("volume", blank), strict=True)
    return [str(patient) if patient and is_named(str(patient), str(volume)) else "" for patient, volume in pairs]


def table_concepts(manifest: StrPath, min_patients: int | None = None, progress: Progress | None = None) -> Concepts:
    """Mine the text that a new model would train on, in every row that is not marked for validation or testing."""
    table = read_manifest(manifest)
    if "split" in table:
        table = table[~stated_splits(table["split"]).isin(("validation", "test"))]
    if "report" not in table or (table := table[table["report"].str.strip() != ""]).empty:
        raise ManifestError("has no report to mine", "Fill in `report` for the training rows.", source=manifest)
    try:
        texts, patients = map(descriptive_text, table["report"]), identities(table)["patient"]
        found = mine_concepts(texts, patients, min_patients=min_patients or MIN_PATIENTS, progress=progress)
    except ReportError as error:
        raise ManifestError(str(error), source=manifest) from error
    if found.unread:
        warn(f"has {found.unread} reports that are not in English, which are skipped.", source=manifest)
    return found
