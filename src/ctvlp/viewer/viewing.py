"""The viewer's state, and the methods that the page calls."""

import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import obliquity

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.dataset.rows import Row
from ctvlp.data.importers.folder_reports import SCAN_SUFFIX
from ctvlp.errors import InputError, ModelError, warn
from ctvlp.inference.batch.inputs import list_scans
from ctvlp.inference.embedding import Embedder
from ctvlp.inference.engine import Result, judge_scan
from ctvlp.inference.explain.heat_maps import Explainer
from ctvlp.inference.index.search import ScanIndex
from ctvlp.inference.pipeline import all_notes
from ctvlp.inference.task import pipeline_of, task_of
from ctvlp.models import ContrastiveModel
from ctvlp.viewer.listing import ScanList
from ctvlp.viewer.results import as_nifti, for_the_page, heat_map, shown
from ctvlp.volumes import Resampled, Volume
from ctvlp.volumes.io.reading import read_volume

HITS = 10
IMAGES_KEPT = 3
NOTABLE_TILT_DEGREES = 5


class Viewer:
    """A model, with the scans and the index to try it on. It holds one scan in memory, and does one job at a time.

    Args:
        model: A model of any task.
        scans: Those to list, as rows of `list_scans`. None is read before the page opens it.
        index: A folder from `ctvlp embed`. The model that made it need not be `model`.
        force: Show results for unfit scans and unlearned labels too, with the reason beside them.
        threshold: The score from which a finding is present. By default, the model's thresholds.
        reading: The keywords of `load_volume` for uploads.
    """

    def __init__(
        self,
        model: Any,
        scans: Sequence[Row] = (),
        index: StrPath | None = None,
        force: bool = False,
        threshold: float | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        self.force, self.reading = force, dict(reading or {})
        self.task = task_of(model.config)
        options = {} if threshold is None else {"threshold": threshold}
        self.pipeline = pipeline_of(self.task, model, **options)
        self.explainer = Explainer(model, self.pipeline.processor) if self.task.target else None
        self.index = None if index is None else self._open_index(index)
        self.images: dict[str, bytes] = {}
        self.scans = ScanList()
        self.scans.add(scans)
        self._hits: dict[int, dict[str, Any]] = {}
        self._scored: dict[int, tuple[Any, Result]] = {}
        self._open_volume: tuple[int, Volume, str] | None = None
        self._resampled: tuple[int, Any] | None = None

    def add_upload(self, stages: Stages, path: Path) -> int:
        """List each study in an uploaded file, and give the first one's number."""
        numbers = self.scans.add(list_scans([path], reading=self.reading, stages=stages))
        self.scans.uploads |= dict.fromkeys(numbers, path)
        return numbers[0]

    def remove(self, _stages: Stages, scan: int) -> None:
        """Delete the uploaded file that holds a scan, and any voxels in memory."""
        self.scans.remove_upload(scan)
        self._open_volume = self._resampled = None

    def describe(self, _stages: Stages) -> dict[str, Any]:
        """What the page needs before any scan is open."""
        return {
            "model": self.pipeline.model.name_or_path,
            "task": self.task.name,
            "scores": self.explainer is not None,
            "takes_labels": isinstance(self.pipeline.model, ContrastiveModel),
            "indexed": None if self.index is None else len(self.index),
            "scans": self.scans.entries(self.scans.listed),
            "hits": self.scans.entries(self._hits),
        }

    def open(self, stages: Stages, scan: int) -> dict[str, Any]:
        """Read a scan afresh, and offer its Hounsfield units, on its own grid. A search hit comes with its report."""
        self._open_volume = self._resampled = None
        volume, series = self._volume(stages, scan)
        if (tilt := np.degrees(obliquity(volume.affine)).max()) > NOTABLE_TILT_DEGREES:
            warn(f"The planes follow the scan's own axes, which are {tilt:.0f}° off the patient's.")
        with stages("Sending the scan"):
            hu = np.empty_like(volume.array, np.int16)
            np.rint(volume.array.clip(-(2**15), 2**15 - 1), out=hu, casting="unsafe")
            image = self._offer(as_nifti(hu, volume.affine))
        grid = {"shape": hu.shape, "spacing": volume.spacing, "orientation": volume.orientation}
        return {"image": image, **grid, "series": series, "report": self._indexed_report(stages, scan)}

    def predict(self, stages: Stages, scan: int) -> dict[str, Any]:
        """What the task's pipeline makes of a scan."""
        options: dict[str, Any] = {"stages": stages} if "stages" in self.pipeline.options else {}
        engine, resampled = self.pipeline.engine(force=self.force, **options), self._checked_input(stages, scan)
        with stages("Running the model"):
            (value,) = engine.run([resampled])
            return shown(value, self._offer)

    def scores(self, stages: Stages, scan: int) -> dict[str, Any]:
        """The findings of a scan that is not open, with its notes, or its `reason` for having none."""
        source = source_of(row := self.scans.row(scan), "volume")
        if scan not in self._scored or self._scored[scan][0] != source:
            with stages("Scoring the patient's other studies"):
                self._scored[scan] = source, next(self.pipeline.engine(1, 1, force=self.force).results([row]))
        result = self._scored[scan][1]
        notes = list(map(for_the_page, all_notes(result)))
        return {"findings": result.value or [], "notes": notes, "reason": for_the_page(result.error)}

    def explain(self, stages: Stages, scan: int, label: str) -> dict[str, Any]:
        """A label's score, its heat map and the notes on it. One that the model did not learn is refused."""
        if self.explainer is None:
            raise ModelError("this model scores no labels", "View a pretrained model or a classifier.")
        label = self.explainer.label(label)
        with warnings.catch_warnings(action="ignore"):  # the page keeps these beside the label's score
            notes = self.explainer.label_notes(label, self.force)
        resampled, (volume, _) = self._checked_input(stages, scan, [label]), self._volume(stages, scan)
        asked = self.pipeline.forward_options | {"candidate_labels": [label]}
        threshold = self.pipeline.resolve_options(asked, force=True).get("thresholds", {}).get(label)
        with stages(f"Explaining {label}") as progress:
            score, heat = self.explainer.evidence(resampled, volume.array.shape, volume.affine, label, None, progress)
            present = None if threshold is None else score >= threshold
            return {"label": label, "score": score, "present": present, "notes": notes, **heat_map(heat, self._offer)}

    def search(
        self, stages: Stages, text: str | None = None, scan: int | None = None, other_patients: bool = False
    ) -> list[dict[str, Any]]:
        """The best matches of a text or a scan, each with the number that opens it."""
        if self.index is None:
            raise InputError("there is no index to search", "Start the viewer with --index.")
        with stages("Searching"):
            query = None if scan is None else self.scans.file(scan)
            hits = self.index.search(text, scan=query, top=HITS, other_patients=other_patients, force=self.force)
        found = {self.scans.number(hit): hit for hit in hits}
        self._hits |= found
        return [found[entry["scan"]] | entry for entry in self.scans.entries(found)]

    def _open_index(self, path: StrPath) -> ScanIndex:
        model = self.pipeline.model
        if isinstance(model, ContrastiveModel):
            with suppress(ModelError):
                return ScanIndex(path, Embedder(model, self.pipeline.processor))
        return ScanIndex(path, device=model.device)

    def _indexed_report(self, stages: Stages, number: int) -> str | None:
        """A hit's report, unless its file now holds another scan."""
        if self.index is None or number not in self._hits:
            return None
        with stages("Comparing the scan with the index"):
            if self.index.still_holds(self.scans.file(number)):
                return self._hits[number].get("report")
        cause = "does not read as it did when it was indexed, so the index's patient and report may not be this scan's"
        warn(f"{cause}. Run `ctvlp embed` again.", source=self.scans.file(number).path)
        return None

    def _volume(self, stages: Stages, number: int) -> tuple[Volume, str]:
        """The scan on its own grid. Of a DICOM study it is the series that the model is given, which is named too."""
        if self._open_volume is None or self._open_volume[0] != number:
            self._open_volume, file = None, self.scans.file(number)
            if not re.search(f"{SCAN_SUFFIX}$", file.path.name.lower()):
                file = replace(file, series=self._model_input(stages, number).series or file.series)
            with stages("Reading the scan"):
                self._open_volume = number, read_volume(file), file.series or ""
        return self._open_volume[1:]

    def _model_input(self, stages: Stages, number: int) -> Any:
        """The scan as the pipeline reads it."""
        if self._resampled is None or self._resampled[0] != number:
            with stages("Resampling the scan"):
                self._resampled = number, self.pipeline.preprocess(self.scans.row(number))
        return self._resampled[1]

    def _checked_input(self, stages: Stages, number: int, labels: Sequence[str] = ()) -> Resampled:
        """The scan on the model's grid. Its notes reach the page as warnings, and an unfit scan is refused."""
        scan, file = self._model_input(stages, number), self.scans.file(number)
        judge_scan(self.pipeline.model, self.pipeline.processor, scan, file, self.force, labels).warn_or_raise(None)
        return scan

    def _offer(self, image: bytes) -> str:
        """An image is dropped once it is fetched, or when newer ones show that nobody will."""
        name = f"{secrets.token_hex(8)}.nii"
        self.images[name] = image
        for old in list(self.images)[:-IMAGES_KEPT]:
            self.images.pop(old, None)
        return f"images/{name}"
