"""A Medical Segmentation Decathlon task, or a dataset in its format such as AMOS."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from ctvlp.data.importers.context import NOT_DOWNLOADED, ImportContext, base_names, is_in
from ctvlp.data.manifest.patients import seeded_splits
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.errors import ManifestError

_LAST_AMOS_CT = 500
_SPLITS = {"training": "train", "validation": "validation", "test": "test"}


def read(context: ImportContext, *, validation: float = 0.1) -> pd.DataFrame:
    path = Path(context.require(r"dataset\.json", "dataset.json"))
    if path.parent != context.root and len(tasks := context.files(r"dataset\.json")) > 1:
        raise ManifestError(f"holds {len(tasks)} datasets", f"Give one, such as {path.parent}.", source=context.root)
    content = read_utf8(path)
    try:
        description = json.loads(content)
        rows, labels = _cases(description, path.parent), _label_names(description["labels"])
        modalities = [str(name).upper() for name in description.get("modality", {"0": "CT"}).values()]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        remedy = "Expected 'labels', and 'training' as a list of {image, label}."
        raise ManifestError(f"is no Decathlon dataset.json ({error!r})", remedy, source=path) from None
    if not any("CT" in name.replace("/", " ").split() for name in modalities):
        raise ManifestError(f"describes {', '.join(modalities)} scans", "Choose a CT task.", source=path)

    present = {os.path.normpath(file) for file in context.files(".*")} | {""}
    rows = context.drop(rows, rows["name"].str.startswith((".", "_")), "its name starts with . or _")
    number = pd.to_numeric(rows["name"].str.extract(r"(?i)^amos_(\d+)")[0])
    rows = context.drop(rows, number > _LAST_AMOS_CT, "an MRI (AMOS ids above 500)")
    rows = context.drop(rows, rows["segmentation"] == "", "has no published labels")
    published = set(rows["split"])
    rows = context.drop(rows, ~is_in(rows["volume"], present), NOT_DOWNLOADED)
    rows = context.drop(rows, ~is_in(rows["segmentation"], present), "its label map is not downloaded")
    rows = context.without_leaks(rows.assign(patient=rows["name"], study=rows["name"]))
    cohort = str(description.get("name") or path.parent.name)
    context.sidecar.update(cohort=cohort, segmentation_labels=labels, findings=[])
    if licence := str(description.get("licence") or description.get("license") or "").strip():
        context.sidecar["licence"] = licence

    if published == {"train"}:
        context.notes.append("Only training cases have labels, so they are split 80/10/10 by a hash of their name.")
        return rows.assign(split=seeded_splits(rows["patient"], 0))
    if "test" not in published:
        context.notes.append("The test cases have no labels, so the dataset's validation cases are the test split.")
        rows = rows.assign(split=rows["split"].replace("validation", "test"))
    return rows if published >= {"validation", "test"} else context.hold_out(rows, validation)


def _cases(description: dict[str, Any], folder: Path) -> pd.DataFrame:
    def located(name: str | None) -> str:
        return os.path.normpath(folder / name.replace("\\", "/")) if name else ""

    cases = []
    for key, split in _SPLITS.items():
        for case in description[key] if key == "training" else description.get(key) or ():
            image, label = (case, None) if isinstance(case, str) else (case["image"], case.get("label"))
            cases.append((located(image), located(label), split))
    rows = pd.DataFrame(cases, columns=["volume", "segmentation", "split"], dtype=str)
    return rows.assign(name=base_names(rows["volume"]))


def _label_names(labels: dict[str, Any]) -> dict[str, str]:
    """Ids to names without the background, from either way round."""
    pairs = labels.items() if all(key.isdecimal() for key in labels) else ((id_, name) for name, id_ in labels.items())
    return {str(int(id_)): str(name) for id_, name in pairs if int(id_)}
