"""What an index holds of a scan beside its vector: the patient, the accession number and the report."""

from collections.abc import Sequence

import pandas as pd

from ctvlp.data.cache.diagnostics import capture_warnings
from ctvlp.data.importers.folder_reports import ACCESSION_COLUMNS
from ctvlp.data.manifest.columns import column_key
from ctvlp.data.manifest.identity import plain_ids, without_placeholders
from ctvlp.data.manifest.parsing import read_cohort
from ctvlp.data.manifest.sources import Source, open_source

DETAIL_COLUMNS = ("patient", "accession", "report")


def details_of(data: Source | Sequence[Source], split: str | None) -> pd.DataFrame:
    """`DETAIL_COLUMNS` for the rows of `data`, in order, and blank where a table does not say.

    `load_studies` makes up an id for an unnamed patient, and prefixes ids where there are several manifests. An index
    outlives any one list of manifests, so it takes the ids as they are written.
    """
    parts = []
    for number, source in enumerate(data if isinstance(data, list | tuple) else [data], 1):
        with capture_warnings():  # they were told when the rows were loaded
            parsed = read_cohort(open_source(source, number), [], 0, ("volume",))
        frame, spelled = parsed.frame, {column_key(name): name for name in parsed.frame}
        numbers = next((frame[spelled[key]] for key in map(column_key, ACCESSION_COLUMNS) if key in spelled), None)
        of_study = frame["study"].where(parsed.named & parsed.stated).dropna()
        part = frame[["report"]].assign(
            patient=frame["patient"].where(parsed.named | frame["study"].isin(of_study), ""),
            accession="" if numbers is None else plain_ids(without_placeholders(numbers)),
        )
        parts.append(part if split is None else part[frame["split"] == split])
    return pd.concat(parts, ignore_index=True)[list(DETAIL_COLUMNS)]
