"""`ctvlp demo` and `ctvlp doctor`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.options import Assignments
from ctvlp_cli.use.evaluate import show_results


def demo(
    out: Annotated[Path, typer.Option(help="Gets the phantoms, model/ and the results.")] = Path("ctvlp-demo"),
    phantoms: Annotated[int, typer.Option(min=10, help="How many to make.")] = 800,
    assignments: Assignments = None,
    as_json: JsonFlag = False,
) -> None:
    """Make chest phantoms, train a small T3D on them in a few minutes, and score it on unseen ones."""
    from ctvlp.demo.run import first_test_scan, run_demo

    metrics = run_demo(out, phantoms, assignments or (), progress_bar)
    if as_json:
        print_json(metrics)
    else:
        show_results({"model": metrics})
    model, manifest = str(out / "model"), str(out / "manifest.csv")
    note(f"\nCurves, embeddings and the worst errors are in {out / 'evaluation' / 'report.html'}.")
    note(f"Where it sees a lung nodule in an unseen phantom is in {out / 'explanation' / 'lung-nodule.png'}.")
    note("\nTry next:", style="bold")
    for command in (
        ["classify", model, first_test_scan(out)],
        ["publish", model, "ctvlp/t3d", "--local"],
        ["train", "spectrum", "--preset", "small", "--data", manifest, "--out", str(out / "spectrum")],
        ["evaluate", model, str(out / "spectrum"), "--data", manifest, "--out", str(out / "comparison")],
    ):
        note(f"  {shlex.join([_program(), *command])}")


def _program() -> str:
    """How to call this command again: `make demo` runs it from an environment that is not on the PATH."""
    return "ctvlp" if shutil.which("ctvlp") or Path(sys.argv[0]).name != "ctvlp" else os.path.relpath(sys.argv[0])


def doctor(as_json: JsonFlag = False) -> None:
    """Show the versions and the device, say why a GPU is not in use, and check a tiny model against the CPU."""
    from ctvlp.inference.doctor import diagnose

    found = diagnose()
    if as_json:
        print_json(found)
    else:
        rows = [*found["versions"].items(), ("driver", found["driver"] or "none"), ("device", found["device"])]
        for precision, check in found["checks"].items():
            verdict = "agrees" if check["passed"] else "DISAGREES"
            rows.append((precision, f"{verdict} with the CPU in float32: gradient cosine {check['gradient_cosine']}"))
        print_table(["", "Found"], rows)
        if found["why_no_gpu"]:
            note(f"No GPU is in use: {found['why_no_gpu']}")
    if not all(check["passed"] for check in found["checks"].values()):
        raise typer.Exit(1)
