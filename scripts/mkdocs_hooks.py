"""What MkDocs needs to build the manual: the API pages' names, links that leave `docs`, and docstrings' examples."""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PACKAGES = ("ctvlp", "ctvlp.data", "ctvlp.volumes", "ctvlp.evaluation", "ctvlp.training")
_WITH_BASES = ("ctvlp.ContrastiveModel", "ctvlp.ScanProcessor")  # whose base classes are not public
_INHERITED = "\n    options: {inherited_members: true}"


def public_names() -> Iterator[tuple[str, str]]:
    """Each exported name's shortest path, and the folder of `ctvlp` that it comes from."""
    seen: set[str] = set()
    for package in PACKAGES:
        folder = ROOT.joinpath("src", *package.split("."))
        source = max(folder.glob("__init__.py*"))  # a lazy package lists its names in __init__.pyi
        for node in ast.parse(source.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                module = f"{package}.{node.module}" if node.level else str(node.module)
                for name in {alias.name for alias in node.names} - seen:
                    seen.add(name)
                    yield f"{package}.{name}", module.split(".")[1]


def with_public_names(markdown: str) -> str:
    """Replace `<!-- public names of: FOLDER... -->` with a mkdocstrings block for each."""

    def blocks(marker: re.Match[str]) -> str:
        paths = [path for path, folder in public_names() if folder in marker[1].split()]
        return "\n\n".join(
            f"::: {path}{_INHERITED if path in _WITH_BASES else ''}" for path in sorted(paths, key=str.lower)
        )

    return re.sub(r"<!-- public names of: (.*) -->", blocks, markdown)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def link(found: re.Match[str]) -> str:
        """The site has no copy of the repository, so a link to a file there becomes its path."""
        target = (Path(page.file.abs_src_path).parent / found[2]).resolve()
        if target.is_relative_to(ROOT / "docs") or not target.exists():
            return found[0]
        path = target.relative_to(ROOT).as_posix()
        return f"`{path}`" if path.endswith(found[1].strip("`/")) else f"{found[1]} (`{path}`)"

    return re.sub(r"\[([^][]+)\]\((\.\./[^)#]+)\)", link, with_public_names(markdown))


class FencedExamples(griffe.Extension):
    """Markdown would take the `>>>` under `Example:` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?<=^Example:\n)    >>> .*(\n+    .*)*",
                lambda code: textwrap.indent(f"```pycon\n{textwrap.dedent(code[0])}\n```", "    "),
                obj.docstring.value,
                flags=re.MULTILINE,
            )
