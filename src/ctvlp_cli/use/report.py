"""`ctvlp report`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from ctvlp_cli.console import note
from ctvlp_cli.options import Model
from ctvlp_cli.use.batch import Batch, TableOut, with_batch_options


@with_batch_options
def report(
    model: Model,
    out: TableOut = None,
    question: Annotated[
        list[str] | None, typer.Option(help="Answer this in place of a draft. Repeat it for several.")
    ] = None,
    templated: Annotated[
        bool, typer.Option("--templated", help="Use a template, as a zero-shot model or a classifier always does.")
    ] = False,
    label: Annotated[
        list[str] | None, typer.Option(help="A finding for the template; repeat it. Default: the model's.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="The score from which the template states a finding. Default: the model's.")
    ] = None,
    beams: Annotated[int, typer.Option(min=1, help="The width of a beam search.")] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0, sample each word.")] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For sampling.")] = 0,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the model's limit.")] = None,
    prompt: Annotated[str | None, typer.Option(help="An instruction in place of the trained one.")] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print each word as it is written.")] = False,
    *,
    batch: Batch,
) -> None:
    """Draft a report for each scan, or answer questions about it."""
    if stream and (batch.as_json or beams > 1 or out or question):
        raise typer.BadParameter("It cannot go with --json, --beams, --out or --question.", param_hint="--stream")
    from transformers import TextStreamer

    from ctvlp.inference.batch.jobs import report_job
    from ctvlp.inference.drafts import DRAFT_MARK
    from ctvlp.tasks.reporting.pipeline import CTReportGenerationPipeline

    batch.start(batch.table_outputs(out, "reports.csv"))
    loaded = batch.load(model)
    pipeline = CTReportGenerationPipeline(loaded, device=loaded.device)
    options = {"question": question, "templated": templated, "label": label, "threshold": threshold, **batch.running}
    options |= {"beams": beams, "temperature": temperature, "seed": seed, "max_new_tokens": max_new_tokens}
    is_streamed = stream and not templated and not pipeline.scorer
    if is_streamed and loaded.config.findings_first and set(loaded.config.findings) - set(pipeline.labels()):
        note("Each draft is printed whole, since its sentences on findings that are not assessed must be removed.")
        is_streamed = False
    if is_streamed:
        streamer = TextStreamer(pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True)
        options |= {"streamer": streamer, "batch_size": 1, "workers": 1}
    job = report_job(model, pipeline, prompt=prompt, **options)
    if is_streamed:  # each scan's path and the draft mark must come before the streamed words
        job.engine.read = _announced(job.engine.read, lambda row: row["volume"])
        job.engine.run = _announced(job.engine.run, lambda _scans: DRAFT_MARK)
    if question and not (out or batch.as_json):
        note(DRAFT_MARK)

    def show(results: list[dict[str, Any]]) -> None:
        if not is_streamed:
            print(_text(results), flush=True)
        _show_scores(results)

    batch.run([job], show, lambda results: results or [{"generated_text": None}], with_heading=not is_streamed)


def _announced(step: Callable[[Any], Any], heading: Callable[[Any], str]) -> Callable[[Any], Any]:
    """`step`, with a heading printed before each call."""

    def run(inputs: Any) -> Any:
        print(heading(inputs), flush=True)
        return step(inputs)

    return run


def _text(results: list[dict[str, Any]]) -> str:
    """The draft or the answer; or for several questions, each with its answer."""
    if len(results) == 1 or "question" not in results[0]:
        return str(results[0]["generated_text"])
    return "\n".join(f"{one['question']}\n  {one['generated_text']}" for one in results)


def _show_scores(results: list[dict[str, Any]]) -> None:
    """On stderr, so that stdout holds the text alone."""
    for label, score in {one["label"]: one["score"] for one in results if "score" in one}.items():
        note(f"{label} scores {score:.2f}.")
    findings = results[0].get("findings", ())
    width = max((len(one["label"]) for one in findings), default=0)
    for one in findings:
        decision = {True: "present", False: "absent", None: ""}[one["present"]]
        sentence = one["sentence"] or ("(not mentioned)" if decision else "(no threshold)")
        line = f"  {one['label']:<{width}}  {one['score']:.2f}  {decision:<7}  {sentence}"
        note(line, style="red" if one["contradicted"] else None)
    for flag in results[0].get("flags", ()):
        note(f"Check: {flag}", style="red")
