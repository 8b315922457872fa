"""Tables as Markdown and LaTeX. Whatever a name holds stays text."""

import re
from collections.abc import Sequence

from ctvlp.core.formatting import markdown_table
from ctvlp.evaluation.report.tables import Table

_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be taken for arguments of the line break before it.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
}


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    parts = ["\n".join(f"- {_markdown(note)}" for note in notes)]
    for table in tables:
        body = markdown_table(table.columns, table.rows, numeric=True, escape=_markdown)
        parts += [f"## {_markdown(_title(table))}", body, _markdown(table.note)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,adjustbox}.", *(f"% {_latex(note)}" for note in notes)]
    for table in tables:
        lines += [
            "",
            r"\begin{table}[!htbp]",
            r"\centering",
            rf"\caption{{{_latex(f'{_title(table)}. {table.note}')}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
            *(r"\toprule", row(table.columns), r"\midrule", *map(row, table.rows), r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"),
        ]
    return "\n".join(lines) + "\n"


def _title(table: Table) -> str:
    return table.title if table.model is None else f"{table.model}: {table.title}"


def _markdown(text: str) -> str:
    """This file is also read as it is, so intervals keep their brackets: they are a link only before a parenthesis."""
    escaped = re.sub(r"[\\`*_|~$#]|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))
