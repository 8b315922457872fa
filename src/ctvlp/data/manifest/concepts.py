"""The concepts of a table's reports, before any training."""

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.manifest.io import read_manifest
from ctvlp.data.manifest.splits import stated_splits
from ctvlp.errors import ManifestError, ReportError, warn
from ctvlp.reports.concepts import Concepts, mine_concepts
from ctvlp.reports.concepts.mining import MIN_PATIENTS


def table_concepts(manifest: StrPath, min_patients: int | None = None, progress: Progress | None = None) -> Concepts:
    """Mine every row that is not marked for validation or testing. A row without a `patient` is one of its own."""
    table = read_manifest(manifest)
    if "report" not in table:
        remedy = f"Name the column that holds the text `report`. Its columns are: {', '.join(table.columns)}."
        raise ManifestError("has no column `report`", remedy, source=manifest)
    if "split" in table:
        table = table[~stated_splits(table["split"], str(manifest))[0].isin(("validation", "test"))]
    table = table[table["report"].str.strip() != ""]
    if table.empty:
        raise ManifestError("has no report to mine", "Fill in `report` for the training rows.", source=manifest)
    patients = (
        table["patient"].str.strip().where(lambda ids: ids != "", table["report"]) if "patient" in table else None
    )
    try:
        found = mine_concepts(table["report"], patients, min_patients=min_patients or MIN_PATIENTS, progress=progress)
    except ReportError as error:
        raise ManifestError(str(error), source=manifest) from error
    if found.unread:
        warn(f"has {found.unread} reports that are not in English, which are passed over.", source=manifest)
    return found
