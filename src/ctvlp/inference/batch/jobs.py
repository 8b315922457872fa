"""What `classify`, `report`, `embed` and `segment` do with a loaded pipeline, for the commands and for the server.

No function here changes the pipeline that it is given. Their keywords are the commands' options, and `running` stands
for `force`, `batch_size` and `workers`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctvlp.data import scan_of
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import InputError, ModelError, warn
from ctvlp.inference.batch.table import Job, Line
from ctvlp.inference.drafts import Scores, as_draft, with_flags
from ctvlp.inference.engine import Result, as_sentences
from ctvlp.inference.pipeline import ScanPipeline, all_notes
from ctvlp.inference.task import scores_labels


def classify_jobs(
    pipelines: Mapping[str, ScanPipeline],
    *,
    label: Sequence[str] | None = None,
    threshold: float | None = None,
    prompts: Sequence[str] | None = None,
    exclusive: bool = False,
    burden: bool = False,
    **running: Any,
) -> list[Job]:
    """A job for each `scoring_pipeline`, by its model's name. Each `label` goes to the models that learned it."""
    options = _given(prompts=prompts, exclusive=exclusive, burden=burden, threshold=threshold)
    labels: Mapping[str, Sequence[str] | None] = dict.fromkeys(pipelines, label)
    if label and len(pipelines) > 1:
        groups = [label] if exclusive else [[name] for name in label]  # classes that sum to 1 stay together
        labels = _share_labels(pipelines, groups, running.get("force", False))
    return [
        _classify_job(name, pipelines[name].with_options(**options, **_given(candidate_labels=asked)), running)
        for name, asked in labels.items()
    ]


def _share_labels(
    pipelines: Mapping[str, ScanPipeline], groups: Sequence[Sequence[str]], force: bool
) -> dict[str, list[str]]:
    """Each model's share of the labels. With `force`, labels that no model learned are scored too."""

    def refusals(labels: Sequence[str], force: bool) -> dict[str, str]:
        found = {}
        for name, pipeline in pipelines.items():
            try:
                pipeline.resolve_options({"candidate_labels": labels}, force)
            except InputError as error:
                found[name] = f"For {name}: {error}"
        return found

    shares: dict[str, list[str]] = {name: [] for name in pipelines}
    for labels in groups:
        refused = refusals(labels, force=False)
        if force and len(refused) == len(pipelines):
            refused = refusals(labels, force=True)
        if len(refused) == len(pipelines):
            raise ModelError(f"no model learned {', '.join(map(repr, labels))}", as_sentences(refused.values()))
        for name in shares.keys() - refused.keys():
            shares[name] += labels
    if unused := [name for name, labels in shares.items() if not labels]:
        warn(f"{', '.join(unused)} learned none of these labels, and scores no scan.")
    return {name: labels for name, labels in shares.items() if labels}


def _classify_job(model: str, pipeline: ScanPipeline, running: dict[str, Any]) -> Job:
    engine, options = pipeline.engine(**running), pipeline.forward_options
    labels, burden = pipeline.labels(options.get("candidate_labels")), options.get("burden")

    def cells(scores: Scores) -> Line:
        return _label_cells(scores) | {f"{one['label']} burden": one["burden"] for one in scores if burden}

    def save(result: Result, row: Row, path: Path) -> None:
        _save_sr(result, row, path, model, result.value)

    columns = [*_label_columns(pipeline, labels), *(f"{name} burden" for name in labels if burden)]
    return Job(model, engine, columns, cells, save, settings=options)


def report_job(
    model: str,
    pipeline: ScanPipeline,
    *,
    question: Sequence[str] | None = None,
    templated: bool = False,
    label: Sequence[str] | None = None,
    threshold: float | None = None,
    beams: int = 1,
    temperature: float = 0,
    seed: int = 0,
    max_new_tokens: int | None = None,
    prompt: str | None = None,
    **running: Any,
) -> Job:
    """Drafts, or answers to each `question`, from a `CTReportGenerationPipeline`."""
    from transformers import set_seed  # which imports peft

    if not (temperature == 0 or 1e-4 <= temperature < math.inf):
        remedy = "Give 0, or a finite number from 0.0001 up."
        raise InputError(f"cannot be {temperature}", remedy, source="--temperature")
    questions, is_scorer = list(dict.fromkeys(question or ())), scores_labels(pipeline.model.config)
    templated = templated or (is_scorer and not questions)
    options = _given(question=questions, templated=templated, candidate_labels=label, threshold=threshold)
    options |= _given(max_new_tokens=max_new_tokens, prompt=prompt, num_beams=beams > 1 and beams)
    options |= {"do_sample": True, "temperature": temperature} if temperature else {}
    pipeline = pipeline.with_options(**options)
    if temperature or (not is_scorer and not templated and pipeline.model.generation_config.do_sample):
        running["batch_size"] = 1  # so that a sampled draft does not depend on the scans beside it
    engine, labels = pipeline.engine(**running), [] if questions else pipeline.labels(label)

    def run(scans: list[Any]) -> Any:
        set_seed(seed)
        return engine.run(scans)

    def cells(results: list[dict[str, Any]]) -> Line:
        if questions:
            return {one["question"]: one["generated_text"] for one in results}
        draft, findings = results[0], results[0].get("findings", ())
        sentences = {f"{one['label']} sentence": one["sentence"] for one in findings}
        flags = {"flags": " ".join(draft["flags"])} if labels else {}
        return {"generated_text": draft["generated_text"]} | flags | _label_cells(findings) | sentences

    def save(result: Result, row: Row, path: Path) -> None:
        asked = "\n".join(f"{question} {answer}" for question, answer in cells(result.value).items())
        draft = as_draft(asked) if questions else with_flags(result.value[0])
        _save_sr(result, row, path, model, result.value[0].get("findings", ()), draft)

    columns = questions or ["generated_text"]
    if labels:
        columns += ["flags", *_label_columns(pipeline, labels), *(f"{name} sentence" for name in labels)]
    return Job(model, replace(engine, run=run), columns, cells, save, settings=[options, seed], private=True)


def embed_job(model: str, pipeline: ScanPipeline, **running: Any) -> Job:
    """Unit vectors from a `CTFeatureExtractionPipeline`, in the column `embedding`."""
    return Job(model, pipeline.engine(**running), ["embedding"], lambda vector: {"embedding": vector})


def segment_job(model: str, pipeline: Any, *, as_seg: bool, **running: Any) -> Job:
    """Each label's volume from a `CTSegmentationPipeline`. The mask is saved as a DICOM SEG, or else as NIfTI."""
    labels = pipeline.segmenter.labels

    def save(result: Result, row: Row, path: Path) -> None:
        if not as_seg:
            return result.value["mask"].save(path, overwrite=True)
        from ctvlp.volumes.io.dicom.writing import write_dicom_seg  # highdicom is slow to import

        mask, scan, notes = result.value["mask"], _series_read(row, result), all_notes(result)
        write_dicom_seg(mask, scan, path, model=public_name(model), names=labels, notes=notes, overwrite=True)

    def cells(value: dict[str, Any]) -> Line:
        return {f"{name} (mL)": volume for name, volume in value["volumes_ml"].items()}

    columns, overlap = [f"{name} (mL)" for name in labels.values()], pipeline.forward_options.get("overlap")
    return Job(model, pipeline.engine(**running), columns, cells, save, settings=overlap)


def public_name(model: str) -> str:
    """A repo id, or a folder's name without its path, which does not belong in a DICOM file."""
    return Path(model).resolve().name if Path(model).is_dir() else model


def _given(**options: Any) -> dict[str, Any]:
    """The options that are set. A 0 counts as set, so that the pipeline can refuse it."""
    return {name: value for name, value in options.items() if value is not False and value not in (None, [], ())}


def _label_columns(pipeline: ScanPipeline, labels: Sequence[str]) -> list[str]:
    return [*labels, *(f"{name} present" for name in pipeline.decided_labels(labels))]


def _label_cells(findings: Scores) -> Line:
    """Each label's score, and `LABEL present` as 1 or 0 for those that a threshold has decided."""
    calls = {f"{one['label']} present": int(one["present"]) for one in findings if one.get("present") is not None}
    return {one["label"]: one["score"] for one in findings} | calls


def _series_read(row: Row, result: Result) -> Any:
    return scan_of({**row, "series": result.series or row.get("series")})


def _save_sr(result: Result, row: Row, path: Path, model: str, findings: Scores, draft: str = "") -> None:
    from ctvlp.volumes.io.dicom.writing import write_dicom_sr

    write_dicom_sr(
        _series_read(row, result),
        path,
        model=public_name(model),
        findings={one["label"]: one["score"] for one in findings},
        present={one["label"]: one["present"] for one in findings if one.get("present") is not None},
        draft=draft,
        notes=all_notes(result),
        overwrite=True,
    )
