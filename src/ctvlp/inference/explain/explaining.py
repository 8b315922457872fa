"""A folder of heat maps and pictures for one scan."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibabel.affines import apply_affine

from ctvlp.core.files import StrPath, atomic_path, locked, require_free
from ctvlp.core.progress import Stages, unwatched
from ctvlp.errors import InputError
from ctvlp.inference.explain.heat_maps import Explainer
from ctvlp.inference.explain.planes import Cuts
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.base.training_stats import PHANTOM_WARNING
from ctvlp.volumes import Scan
from ctvlp.volumes.io.hounsfield import hu_slices
from ctvlp.volumes.io.reading import open_scan

FORMAT_VERSION = 1


def write_explanations(
    model: StrPath | Explainer,
    scan: Scan,
    labels: str | Sequence[str],
    out: StrPath,
    *,
    prompts: Prompts | None = None,
    window: tuple[float, float] | None = None,
    force: bool = False,
    stages: Stages = unwatched,
    **reading: Any,
) -> list[dict[str, Any]]:
    """Write a NIfTI heat map and a PNG for each label, and `explanation.json`, into the new folder `out`.

    The scan is read, and each map is written, a slice at a time. So memory does not grow with the scan.

    Args:
        model: A folder, a repo id or an `Explainer`.
        scan: A path, or anything else that `load_volume` takes.
        labels: Findings in words, or a classifier's labels.
        out: A new or empty folder.
        prompts: Other wording, with {} for the label.
        window: The HU from black to white in the picture. By default the model's.
        force: Explain an unfit scan, or a label that the model did not learn, with the reason in `notes`.
        stages: Opens a progress callback for each label.
        **reading: The keywords of `load_volume`.

    Returns:
        For each label: `label`, `score`, `peak_voxel`, `peak_ras_mm`, `notes`, and the paths `heat_map` and `picture`.

    Example:
        ```python
        write_explanations("ctvlp-demo/model", "scan.nii.gz", ["Emphysema"], "explained")[0]["picture"]
        ```
    """
    require_free(out)
    if window is not None and not float("-inf") < window[0] < window[1] < float("inf"):
        raise InputError(f"cannot be {window}", "Give two HU values, the lower first.", source="window")
    explainer = model if isinstance(model, Explainer) else Explainer.from_pretrained(model)
    given = [labels] if isinstance(labels, str) else labels
    if not (names := list(dict.fromkeys(explainer.label(label, prompts) for label in given))):
        raise InputError("there is no label to explain", "Name a finding in words.")
    label_notes = {label: explainer.label_notes(label, force) for label in names}
    grid = explainer.processor.feature_extractor
    results: list[dict[str, Any]] = []
    phantoms = [PHANTOM_WARNING] if explainer.model.trained_on.get("only_phantoms") else []
    with locked(out), atomic_path(out) as folder:
        folder.mkdir()
        seen, scan_notes = explainer.read(scan, force, names, **reading)
        reading |= {"series": seen.series} if seen.series else {}
        for label, stem in zip(names, _stems(names), strict=True):
            with stages(f"Explaining {label}") as progress:
                stream = open_scan(scan, **reading)
                score, heat = explainer.evidence(seen, stream.shape, stream.affine, label, prompts, progress)
                cuts = Cuts(stream.shape, stream.affine, heat.peak)
                hu = cuts.sample_slices(hu_slices(stream), stream.axes)
            files = {"heat_map": f"{stem}.nii.gz", "picture": f"{stem}.png"}
            heat.save(folder / files["heat_map"])
            notes = [*scan_notes, *label_notes[label]]
            caption = " ".join(["See the notes in explanation.json."] * bool(notes) + phantoms)
            picture = cuts.draw(hu, heat.on_model_grid(), label, score, window or grid.window, caption)
            picture.save(folder / files["picture"], optimize=True)
            peak_mm = heat.peak and tuple(apply_affine(heat.affine, heat.peak).tolist())
            peak = {"peak_voxel": heat.peak, "peak_ras_mm": peak_mm}
            results.append({"label": label, "score": score, **peak, "notes": notes, **files})
        name = os.fspath(scan) if isinstance(scan, str | os.PathLike) else None
        record = {"format_version": FORMAT_VERSION, "volume": name, "series": seen.series, "findings": results}
        (folder / "explanation.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return [result | {key: str(Path(out) / result[key]) for key in files} for result in results]


def _stems(labels: Sequence[str]) -> list[str]:
    """A safe file name for each label. Those that would clash are numbered."""
    stems = ["-".join(re.findall(r"[^\W_]+", label.casefold()))[:48] or "finding" for label in labels]
    return [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
