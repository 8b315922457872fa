"""report.html: one file, with nothing to fetch."""

from typing import Any

from jinja2 import Environment, PackageLoader

from ctvlp.evaluation.tables import result_notes, result_tables


def render_report(results: dict[str, dict[str, Any]]) -> str:
    environment = Environment(loader=PackageLoader("ctvlp.evaluation", ""), autoescape=True, trim_blocks=True)
    return environment.get_template("report.html.j2").render(tables=result_tables(results), notes=result_notes(results))
