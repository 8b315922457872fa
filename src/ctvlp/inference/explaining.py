"""A folder of heat maps and pictures for one scan."""

import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctvlp.errors import InputError
from ctvlp.files import StrPath, atomic_path, require_free
from ctvlp.inference.heat_maps import Explainer
from ctvlp.inference.planes import draw_planes
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.base.experience import PHANTOM_WARNING
from ctvlp.progress import Stages, unwatched
from ctvlp.volumes import Scan, load_volume

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_explanations(
    model: StrPath | Explainer,
    scan: Scan,
    labels: str | Sequence[str],
    out: StrPath,
    *,
    prompts: Prompts | None = None,
    window: tuple[float, float] | None = None,
    stages: Stages = unwatched,
    **reading: Any,
) -> list[dict[str, Any]]:
    """Write a NIfTI heat map and a PNG for each label, and `explanation.json`, into the new folder `out`.

    Returns each label's `label`, `score`, `peak_voxel`, `peak_ras_mm`, and the paths `heat_map` and `picture`.

    Args:
        model: A folder, a repo id or an `Explainer`.
        window: The HU from black to white in the picture. By default the model's.
        reading: The keywords of `load_volume`.
    """
    require_free(out)
    if window is not None and not float("-inf") < window[0] < window[1] < float("inf"):
        raise InputError(f"cannot be {window}", "Give two HU values, the lower first.", source="window")
    explainer = model if isinstance(model, Explainer) else Explainer.from_pretrained(model)
    given = [labels] if isinstance(labels, str) else labels
    if not (names := list(dict.fromkeys(explainer.label(label, prompts) for label in given))):
        raise InputError("there is no label to explain", "Name a finding in words.")
    volume = load_volume(scan, **reading)
    results: list[dict[str, Any]] = []
    note = PHANTOM_WARNING if explainer.model.config.trained_on.get("only_phantoms") else ""
    with atomic_path(out) as folder:
        folder.mkdir()
        for label, stem in zip(names, _stems(names), strict=True):
            with stages(f"Explaining {label}") as progress:
                found = explainer.explain(volume, label, prompts, progress)
            if found.score < 0.5:
                logger.info("%s scores only %.2f, so its peak need not mark anything of the kind.", label, found.score)
            files = {"heat_map": f"{stem}.nii.gz", "picture": f"{stem}.png"}
            found.heat.save(folder / files["heat_map"])
            picture = draw_planes(found, window or explainer.processor.feature_extractor.window, note)
            picture.save(folder / files["picture"], optimize=True)
            place = {"peak_voxel": found.peak, "peak_ras_mm": found.peak_mm}
            results.append({"label": label, "score": found.score, **place, **files})
        name = os.fspath(scan) if isinstance(scan, str | os.PathLike) else None
        record = {"format_version": FORMAT_VERSION, "volume": name, "findings": results}
        (folder / "explanation.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return [result | {key: str(Path(out) / result[key]) for key in files} for result in results]


def _stems(labels: Sequence[str]) -> list[str]:
    """A safe file name for each label. Those that would clash are numbered."""
    stems = ["-".join(re.findall(r"[^\W_]+", label.casefold()))[:48] or "finding" for label in labels]
    return [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
