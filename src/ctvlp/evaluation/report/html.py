"""report.html: one file, with nothing to fetch and no script."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.report import cases, charts, pictures
from ctvlp.evaluation.report.headline import TEXT_METRICS
from ctvlp.evaluation.report.tables import PROTOCOLS, Results, result_notes, result_tables
from ctvlp.evaluation.results import Measured


def render_report(results: Results, all_measured: Sequence[Measured], cohort: Cohort, options: Options) -> str:
    systems = [measured.system for measured in all_measured]
    # Everything about individuals comes from these, so the switch has one place to act.
    shown = all_measured if options.show_patients else []
    individuals: dict[str, dict[str, object]] = {
        "spaces": {one.system.name: pictures.space_of(one.system, cohort, options.seed) for one in shown},
        "burdens": {one.system.name: charts.burden_charts(one.system) for one in shown},
        "errors": {one.system.name: cases.worst_errors(one.system, cohort) for one in shown},
        "drafts": {
            one.system.name: one.generation and cases.drafts(one.system, one.generation, cohort) for one in shown
        },
    }
    environment = Environment(
        loader=PackageLoader("ctvlp.evaluation.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    return environment.get_template("report.html.j2").render(
        models=list(results),
        tables=result_tables(results),
        notes=result_notes(results),
        overlapping=[name for name, result in results.items() if result.get("patients_seen_in_training")],
        protocols=PROTOCOLS,
        curves=charts.curves(systems, options.show_patients),
        curve_legend={place: system.name for place, system in enumerate(systems) if system.scored},
        palette=pictures.PALETTE,
        metric_names=TEXT_METRICS,
        show_patients=options.show_patients,
        **{kind: {name: own for name, own in found.items() if own} for kind, found in individuals.items()},
    )
