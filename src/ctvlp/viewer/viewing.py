"""What the page can ask for. It names scans by number, so it reaches only those that the viewer was given."""

import secrets
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import obliquity

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages
from ctvlp.data import scan_of
from ctvlp.errors import InputError, ModelError, warn
from ctvlp.inference.embedding import Embedder
from ctvlp.inference.explain.heat_maps import Explainer
from ctvlp.inference.index.search import ScanIndex
from ctvlp.inference.task import task_of
from ctvlp.models import ContrastiveModel
from ctvlp.viewer.niivue import as_nifti
from ctvlp.viewer.results import heat_map, shown
from ctvlp.volumes import ScanFile, Volume, load_volume

HITS = 10
IMAGES_KEPT = 3
NOTABLE_TILT_DEGREES = 5
SAME_SCAN_COSINE = 0.999


class Viewer:
    """A model, with the scans and the index to try it on. It holds one scan in memory, and does one job at a time.

    Args:
        model: A model of any task.
        scans: Those to list. None is read before the page opens it.
        index: A folder from `ctvlp embed`. The model that made it need not be `model`.
    """

    def __init__(self, model: Any, scans: Sequence[ScanFile] = (), index: StrPath | None = None) -> None:
        self.task = task_of(model.config)
        self.pipeline = self.task.pipeline(model, task=self.task.name, device=model.device)
        self.explainer = Explainer(model, self.pipeline.processor) if self.task.target else None
        self.index = None if index is None else self._open_index(index)
        self.images: dict[str, bytes] = {}
        self._scans: list[ScanFile] = []
        self._numbers: dict[ScanFile, int] = {}
        self._listed: set[int] = set()
        self._held: tuple[int, Volume] | None = None
        for scan in scans:
            self.add(scan)

    def add(self, scan: ScanFile) -> int:
        """List a scan, and give its number."""
        self._listed.add(number := self._number(scan))
        return number

    def describe(self) -> dict[str, Any]:
        """What the page needs before any scan is open."""
        return {
            "model": self.pipeline.model.name_or_path,
            "task": self.task.name,
            "explains": self.explainer is not None,
            "indexed": None if self.index is None else len(self.index),
            "scans": [self._entry(number) for number in sorted(self._listed)],
        }

    def open(self, stages: Stages, scan: int) -> dict[str, Any]:
        """Read a scan afresh, and offer its Hounsfield units, on its own grid."""
        self._held = None
        volume = self._volume(stages, scan)
        if (tilt := np.degrees(obliquity(volume.affine)).max()) > NOTABLE_TILT_DEGREES:
            warn(f"The planes follow the scan's own axes, which are {tilt:.0f}° off the patient's.")
        with stages("Sending the scan"):
            hu = np.empty_like(volume.array, np.int16)
            np.rint(volume.array.clip(-(2**15), 2**15 - 1), out=hu, casting="unsafe")
            image = self._offer(as_nifti(hu, volume.affine))
        return {"image": image, "shape": hu.shape, "spacing": volume.spacing, "orientation": volume.orientation}

    def predict(self, stages: Stages, scan: int) -> dict[str, Any]:
        """What the task's pipeline makes of a scan."""
        volume = self._volume(stages, scan)
        wanted: dict[str, Any] = {"decisions": True, "stages": stages}
        if self.index is not None and scan not in self._listed:
            self._check_hit(stages, self.index, scan, volume)
        with stages("Running the model"):
            result = self.pipeline(volume, **{key: wanted[key] for key in wanted if key in self.pipeline.options})
            return shown(result, self._offer)

    def explain(self, stages: Stages, scan: int, label: str) -> dict[str, Any]:
        """Any label's score and heat map."""
        if self.explainer is None:
            raise ModelError("this model scores no labels", "View a pretrained model or a classifier.")
        label, volume = self.explainer.label(label), self._volume(stages, scan)
        with stages(f"Explaining {label}") as progress:
            seen = self.pipeline.processor.feature_extractor.resample(volume)
            score, heat = self.explainer.evidence(seen, volume.array.shape, volume.affine, label, None, progress)
            return {"label": label, "score": score, **heat_map(heat, self._offer)}

    def search(
        self, stages: Stages, text: str | None = None, scan: int | None = None, other_patients: bool = False
    ) -> list[dict[str, Any]]:
        """The best matches of a text or a scan, each with the number that opens it."""
        if self.index is None:
            raise InputError("there is no index to search", "Start the viewer with --index.")
        with stages("Searching"):
            query = None if scan is None else self._file(scan)
            hits = self.index.search(text, scan=query, top=HITS, other_patients=other_patients)
        return [hit | self._entry(self._number(scan_of(hit))) for hit in hits]

    def _open_index(self, path: StrPath) -> ScanIndex:
        model = self.pipeline.model
        if isinstance(model, ContrastiveModel):
            with suppress(ModelError):
                return ScanIndex(path, Embedder(model, self.pipeline.processor))
        return ScanIndex(path, device=model.device)

    def _check_hit(self, stages: Stages, index: ScanIndex, scan: int, volume: Volume) -> None:
        with stages("Comparing the scan with the index"), warnings.catch_warnings(action="ignore"):
            best = index.search(scan=volume, top=1)[0]
        if best["score"] < SAME_SCAN_COSINE:
            cause = "It has changed, or its manifest declared how to read it (slope, spacing, orientation)."
            warn(f"does not read as it did when it was indexed. {cause}", source=self._file(scan).path)

    def _number(self, scan: Any) -> int:
        if scan not in self._numbers:
            self._numbers[scan] = len(self._scans)
            self._scans.append(scan)
        return self._numbers[scan]

    def _entry(self, number: int) -> dict[str, Any]:
        scan = self._scans[number]
        name = Path(scan.path).absolute().name + (f" (series {scan.series})" if scan.series else "")
        return {"scan": number, "name": name, "path": str(scan.path)}

    def _file(self, number: int) -> ScanFile:
        if not 0 <= number < len(self._scans):
            raise InputError(f"there is no scan {number}", "Reload the page.")
        return self._scans[number]

    def _volume(self, stages: Stages, number: int) -> Volume:
        if self._held is None or self._held[0] != number:
            self._held = None
            with stages("Reading the scan"):
                self._held = number, load_volume(self._file(number))
        return self._held[1]

    def _offer(self, image: bytes) -> str:
        """An image is dropped once it is fetched, or when newer ones show that nobody will."""
        name = f"{secrets.token_hex(8)}.nii"
        self.images[name] = image
        for old in list(self.images)[:-IMAGES_KEPT]:
            self.images.pop(old, None)
        return f"images/{name}"
