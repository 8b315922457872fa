"""`ctvlp report`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json
from ctvlp_cli.options import BatchSize, Device, DType, Model, Workers
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading
from ctvlp_cli.use.batch import Batch, Data, DicomFlag, Inputs, TableOut, public_name, table_outputs


def report(
    model: Model,
    scans: Inputs = None,
    data: Data = None,
    out: TableOut = None,
    dicom: DicomFlag = False,
    question: Annotated[
        list[str] | None, typer.Option(help="Answer this in place of a draft. Repeat it for several.")
    ] = None,
    templated: Annotated[
        bool, typer.Option("--templated", help="Use a template, as a zero-shot model or a classifier always does.")
    ] = False,
    label: Annotated[
        list[str] | None, typer.Option(help="A finding for the template; repeat it. Default: the model's.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="The score from which the template states a finding.")] = None,
    beams: Annotated[int, typer.Option(min=1, help="The width of a beam search.")] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0, sample each word.")] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For sampling.")] = 0,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the model's own limit.")] = None,
    prompt: Annotated[str | None, typer.Option(help="An instruction in place of the model's own.")] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print each word as it is written.")] = False,
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    workers: Workers = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Draft a report for each scan, or answer questions about it."""
    if stream and (as_json or beams > 1 or out or question):
        raise typer.BadParameter("It cannot go with --json, --beams, --out or --question.", param_hint="--stream")
    if not math.isfinite(temperature) or 0 < temperature < 1e-4:
        raise typer.BadParameter("Give 0, or a finite number from 0.0001 up.", param_hint="--temperature")
    from transformers import TextStreamer, set_seed

    from ctvlp.inference import load_config
    from ctvlp.inference.drafts import DRAFT_MARK
    from ctvlp.inference.placement import load_on_device
    from ctvlp.tasks.reporting.pipeline import CTReportGenerationPipeline as Pipeline
    from ctvlp.tasks.reporting.pipeline import scores_labels

    outputs = table_outputs(out, "reports.csv", dicom, overwrite)
    if not (is_scorer := scores_labels(load_config(model))):
        load_config(model, Pipeline.model_class)
    templated, questions = templated or (is_scorer and not question), list(dict.fromkeys(question or ()))
    options = reading(series, spacing, orientation, slope, intercept, intensity)
    batch = Batch(scans or (), data or (), dict(options), outputs, "SR" if outputs and outputs.table != out else None)
    given = {"question": questions, "templated": templated, "candidate_labels": label, "max_new_tokens": max_new_tokens}
    options |= {name: value for name, value in given.items() if value}
    options |= {"threshold": threshold} if threshold is not None else {}
    options |= {"num_beams": beams} if beams > 1 else {}
    options |= {"do_sample": True, "temperature": temperature} if temperature else {}
    loaded = load_on_device(model, device, dtype)
    pipeline = Pipeline(loaded, device=loaded.device, prompt=prompt, **options)
    if outputs:
        # A sampled draft is seeded and written alone, so that it does not depend on the scans beside it.
        size = 1 if temperature or (not templated and loaded.generation_config.do_sample) else batch_size
        layout = _layout(seed, public_name(model), questions, pipeline.labels(label))
        batch.run(pipeline, layout, size, workers, as_json)
        return
    set_seed(seed)
    names = [row["volume"] for row in batch.rows]
    if as_json:
        results = zip(names, pipeline(batch.scans, batch_size=batch_size, num_workers=workers or 1), strict=True)
        print_json([{"volume": scan, **one} for scan, own in results for one in own[: len(questions) or 1]])
        return
    if questions:
        note(DRAFT_MARK)
    written = pipeline(iter(batch.scans), batch_size=batch_size, num_workers=workers)
    for index, (name, scan) in enumerate(zip(names, batch.scans, strict=True)):
        heading = f"\n{name}" if index else name
        if stream and not templated:
            print(heading, DRAFT_MARK, sep="\n", flush=True)
            own = pipeline(scan, streamer=TextStreamer(pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True))
        else:
            own = next(written)
            print(heading, _answers(own) if questions else own[0]["generated_text"], sep="\n", flush=True)
        _show_scores(own)


def _answers(answers: list[dict[str, Any]]) -> str:
    if len(answers) == 1:
        return str(answers[0]["generated_text"])
    return "\n".join(f"{one['question']}\n  {one['generated_text']}" for one in answers)


def _show_scores(results: list[dict[str, Any]]) -> None:
    """On stderr, so that stdout holds the text alone."""
    for label, score in {one["label"]: one["score"] for one in results if "score" in one}.items():
        note(f"{label} scores {score:.2f}.")
    findings = results[0].get("findings", ())
    width = max((len(one["label"]) for one in findings), default=0)
    for one in findings:
        decision = "present" if one["present"] else "absent"
        line = f"  {one['label']:<{width}}  {one['score']:.2f}  {decision:<7}  {one['sentence'] or '(not mentioned)'}"
        note(line, style="red" if one["contradicted"] else None)
    for flag in results[0].get("flags", ()):
        note(f"Check: {flag}", style="red")


def _layout(seed: int, model: str, questions: list[str], labels: list[str]) -> Any:
    from transformers import set_seed

    from ctvlp.data import scan_of
    from ctvlp.inference.batch.running import Layout
    from ctvlp.inference.drafts import as_draft, with_flags
    from ctvlp.volumes.io.dicom.writing import write_dicom_sr

    def scores(draft: dict[str, Any]) -> dict[str, float]:
        return {one["label"]: one["score"] for one in draft.get("findings", ())}

    def cells(results: list[dict[str, Any]]) -> dict[str, Any]:
        if questions:
            return {one["question"]: one["generated_text"] for one in results}
        draft = results[0]
        sentences = {f"{one['label']} sentence": one["sentence"] for one in draft.get("findings", ())}
        flags = {"flags": " ".join(draft["flags"])} if labels else {}
        return {"generated_text": draft["generated_text"]} | flags | scores(draft) | sentences

    def save(results: list[dict[str, Any]], row: Any, path: Path) -> None:
        scan: Any = scan_of(row)
        asked = "\n".join(f"{question} {answer}" for question, answer in cells(results).items())
        text = as_draft(asked) if questions else with_flags(results[0])
        write_dicom_sr(scan, path, model=model, findings=scores(results[0]), draft=text, overwrite=True)

    of_scores = ["flags", *labels, *(f"{name} sentence" for name in labels)] if labels else []
    return Layout(
        columns=questions or ["generated_text", *of_scores],
        cells=cells,
        save=save,
        before=lambda: set_seed(seed),
        settings=seed,
    )
