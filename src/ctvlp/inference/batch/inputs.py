"""The scans that files, folders and manifests stand for, as rows of a manifest."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.dataset.rows import Row, reading_options
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.importers.context import ImportContext
from ctvlp.data.importers.folder import find_scans
from ctvlp.data.importers.folder_reports import SCAN_SUFFIX
from ctvlp.errors import InputError, ManifestError, VolumeError, warn
from ctvlp.volumes.io.dicom.files import export_files, is_zip
from ctvlp.volumes.io.dicom.rules import SeriesRules
from ctvlp.volumes.io.pictures import is_image_stack

logger = logging.getLogger(__name__)

_SCAN_NAME = re.compile(rf".+(?:{SCAN_SUFFIX}|\.zip)", re.IGNORECASE | re.DOTALL)
_DAMAGED = "a damaged DICOM file"
_DEAD_LINK = "a link that leads nowhere"


def list_scans(
    paths: Sequence[str],
    manifests: Sequence[StrPath] = (),
    *,
    by_study: bool = True,
    with_pictures: bool = False,
    stages: Stages = unwatched,
) -> list[Row]:
    """A row for each scan, in order: its `volume`, and how to read it. No voxels are read, and bad scans stay in.

    Args:
        paths: Scans, and folders or zip files that hold any number of them.
        manifests: Their rows follow, whatever their split.
        by_study: If False, a folder with one patient's DICOM is one scan, as for `load_volume`, whatever else it holds.
        with_pictures: Count folders of pictures that lie among other scans. They cannot be read without a spacing.
    """
    if not paths and not manifests:
        raise InputError("there is no scan to read", "Give a file, a folder, or --data MANIFEST.")
    rows: list[Row] = []
    for path in paths:
        found: list[Row] = []
        if os.path.isdir(path) or (os.path.isfile(path) and is_zip(Path(path))):  # noqa: PTH112, PTH113 (they never raise)
            with stages("Looking for scans") if by_study else unwatched("") as progress:
                found = _inside(ImportContext(Path(path).absolute(), progress), by_study, with_pictures)
        rows += found or [{"volume": path}]  # if it is no scan, reading it will say why
    for manifest in manifests:  # its splits and findings do not matter here, and nor does what is wrong with them
        listed = gather_studies(manifest, findings=[], require=("volume",)).dataset()
        rows += [{"volume": row["volume"], **reading_options(row)} for row in file_rows(listed)]
    return rows


def _inside(context: ImportContext, by_study: bool, with_pictures: bool) -> list[Row]:
    """The scans that `ctvlp import folder` finds, and the damaged ones. Nothing if the root is itself one scan."""
    try:
        context.folders()
    except ManifestError:  # a folder that cannot be listed may hide scans
        if by_study:
            raise
        return []
    try:
        found = find_scans(context, SeriesRules(), False).to_dict("records")
    except ManifestError:
        found = []
    stacks = {row["volume"] for row in found if not row["series"] and Path(row["volume"]).is_dir()}
    loose_dicom = [row for row in found if row["series"] and not is_zip(Path(row["volume"]))]
    own = found if context.root.is_file() else loose_dicom
    if stacks and not with_pictures and len(stacks) < len(found):
        context.leave_out("a folder of pictures, which needs --spacing", sorted(stacks))
        found = [row for row in found if row["volume"] not in stacks]
    rows: list[Row] = [{"volume": row["volume"], **reading_options({"series": row["series"]})} for row in found]
    rows += [{"volume": path} for path in _damaged(context, {row["volume"] for row in found})]
    is_one_patient = len({row["patient"] for row in own}) == 1
    is_stack = context.root.as_posix() in stacks and is_image_stack(context.root)
    if not rows or ((is_one_patient or is_stack) and (len(rows) == 1 or not by_study)):
        return []
    logger.info("%s: found %d scan%s.", context.root, len(rows), "s" * (len(rows) > 1))
    for reason, names in context.left_out.items():
        warn(f"left out {len(names):,} ({reason}), such as {names[0]}", source=context.root)
    return sorted(rows, key=lambda row: Path(row["volume"]).parts)


def _damaged(context: ImportContext, found: set[str]) -> list[str]:
    """What was a scan, though no series can be found in it. It gets a row, so that its error is not overlooked."""
    links = [f"{context.root}/{name}" for name in context.left_out.get(_DEAD_LINK, ()) if _SCAN_NAME.fullmatch(name)]
    messages, damaged = context.left_out.get(_DAMAGED, ()), []
    for folder, names in context.folders():
        paths = [f"{folder}/{name}" for name in names]
        for path in paths:
            if path not in found and is_zip(Path(path)) and not _is_sound_zip(path, messages):
                damaged.append(path)
        starts = tuple(f"{path}: " for path in paths) if messages else ()
        if found.isdisjoint([folder, *paths]) and (own := [text for text in messages if text.startswith(starts)]):
            # A folder is read with all beneath it, which would be another scan.
            holds_more = any(other.startswith(f"{folder}/") for other in found)
            damaged.append(next(path for path in paths if own[0].startswith(f"{path}: ")) if holds_more else folder)
    return links + damaged


def _is_sound_zip(path: str, damaged: Sequence[str]) -> bool:
    try:
        export_files(Path(path))
    except VolumeError:
        return False
    return not any(message.startswith(f"{path}/") for message in damaged)
