"""SCALE-VLP's input as files: scans on one grid, as compressed NIfTI of signed bytes."""

import gzip
import hashlib
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from ctvlp.core.files import StrPath, atomic_path, require_free, sweep, writing
from ctvlp.core.progress import Progress
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.cache.workers import Failure, file_rows, run_all
from ctvlp.data.dataset.rows import Row, name_of, reading_options, require_trainable
from ctvlp.data.manifest.columns import MASK_COLUMNS, PATH_COLUMNS, READING_COLUMNS, bytes_column
from ctvlp.data.manifest.findings import label_lists
from ctvlp.data.manifest.io import read_manifest, read_sidecar, sidecar_path, write_manifest
from ctvlp.errors import ManifestError, warn_first
from ctvlp.volumes import Resampled
from ctvlp.volumes.io.stream import warn_of

_MARK = "ctvlp int8 1"


@dataclass
class ExportReport:
    """What `export_int8` did.

    Attributes:
        manifest: The table of every row but the failures. None if every row failed.
        written, reused: How many files were made, and how many were there already.
        failures: Each scan that could not be exported.
    """

    manifest: Path | None
    written: int
    reused: int
    failures: list[Failure]


def export_int8(
    rows: Dataset | DatasetDict,
    cache: VolumeCache,
    out: StrPath,
    *,
    origins: Sequence[dict[str, str]] = (),
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> ExportReport:
    """Write each scan, on the grid of the cache's processor, to ``out/volumes``, with a manifest of them beside it.

    The processor's window is spread over −128…127, and the header scales that back, so any NIfTI reader gets HU.
    The same scan always gives the same bytes. Running it again continues an export; a file that is there with other
    content is a failure unless `overwrite` is set.

    Args:
        rows: Studies from `load_studies`.
        cache: Its processor gives the grid and the window.
        out: The folder to write.
        origins: The cohorts and licences of the rows, for the sidecar.
        overwrite: Replace files that have other content.
        workers: Processes that decode.
        progress: Called with (done, total), in rows.

    Example:
        >>> export_int8(load_studies("manifest.csv"), VolumeCache(processor), "out").manifest
    """
    rows = concatenate_datasets(list(rows.values())) if isinstance(rows, DatasetDict) else rows
    if embedded := [column for column in MASK_COLUMNS if bytes_column(column) in rows.column_names]:
        columns = [name for column in embedded for name in (column, bytes_column(column))]
        raise ManifestError("a manifest cannot point to masks inside a dataset", f"Remove the columns {columns}.")
    folder = Path(out).expanduser().resolve()
    manifest = folder / "manifest.csv"
    settings = {"format": _MARK, **cache.volume_processor.grid_settings()}
    if not overwrite and not _continues(manifest, rows, settings):
        require_free(manifest)
        require_free(sidecar_path(manifest))

    sweep(folder)
    outcomes = run_all(partial(_export, cache, folder, overwrite), rows, workers, progress)
    warn_first(message for outcome in outcomes for message in outcome.warnings)
    paths = {outcome.index: outcome.value[0] for outcome in outcomes if not outcome.failure}
    written = sum(outcomes[index].value[1] for index in paths)
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    if paths:
        obsolete = {*READING_COLUMNS, *map(bytes_column, PATH_COLUMNS)}.intersection(rows.column_names)
        frame = rows.remove_columns(list(obsolete)).with_format("pandas")[:].iloc[list(paths)]
        sidecar = {**label_lists(rows), "export": settings, "origins": list(origins)}
        write_manifest(frame.assign(volume=list(paths.values())), manifest, sidecar=sidecar, overwrite=True)
    return ExportReport(manifest if paths else None, written, len(paths) - written, failures)


def int8_nifti(scan: Resampled, window: tuple[int, int]) -> bytes:
    """The content of a .nii.gz, free of names and times."""
    low, high = window
    step = (high - low) / 255
    levels = ((scan.voxels.numpy().astype(np.int32) - low) * 510 + (high - low)) // (2 * (high - low))
    header = nib.Nifti1Header(endianness="<")
    header.set_data_shape(levels.shape[::-1])
    header.set_data_dtype(np.int8)
    header.set_qform(scan.affine, code="scanner")
    header.set_sform(scan.affine, code="scanner")
    header.set_xyzt_units("mm")
    header.set_slope_inter(step, low + 128 * step)
    header["descrip"] = _MARK
    content = io.BytesIO()
    # zlib, since ISA-L's output depends on the processor's instruction set.
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=content, mtime=0) as file:
        header.write_to(file)
        file.write((levels - 128).astype(np.int8).tobytes())
    return content.getvalue()


def _continues(manifest: Path, rows: Dataset, settings: dict[str, Any]) -> bool:
    """Whether the manifest is from an export of these rows, or of some of them, with these settings."""
    if not manifest.exists() or read_sidecar(manifest).get("export") != settings:
        return False
    return {Path(path).name for path in read_manifest(manifest)["volume"]} <= set(map(_file_name, file_rows(rows)))


def _export(cache: VolumeCache, folder: Path, overwrite: bool, row: Row) -> tuple[str, bool]:
    scan = cache.read(row, store=True)
    require_trainable(row, scan.doubts)  # a NIfTI file could not carry them
    warn_of(scan.doubts, name_of(row))
    content = int8_nifti(scan, cache.volume_processor.window)
    path = folder / "volumes" / _file_name(row)
    with writing(path):
        if path.exists() and path.read_bytes() == content:
            return str(path), False
    if path.exists() and not overwrite:
        cause = "exists with other content, since its scan or the grid has changed"
        raise ManifestError(cause, "Overwrite it, or export to another folder.", source=path)
    with atomic_path(path, overwrite=True, staging=folder) as partial_path:
        partial_path.write_bytes(content)
    return str(path), True


def _file_name(row: Row) -> str:
    """The scan's name, and a hash of its source, because many datasets call every scan ct.nii.gz."""
    source = name_of(row)
    stem = re.sub(r"(\.[A-Za-z]{3,4})?(\.gz)?$", "", Path(source).name)
    digest = hashlib.sha256(json.dumps([source, reading_options(row)], default=str).encode()).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', stem).lstrip('.')[:100]}-{digest}.nii.gz"
