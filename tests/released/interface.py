"""Describes the public interface. `names.txt` is what this printed for the release:

PYTHONPATH=RELEASE/src python tests/released/interface.py > tests/released/names.txt
"""

import dataclasses
import inspect
from importlib import import_module
from pkgutil import resolve_name

import typer

PACKAGES = ("ctvlp", "ctvlp.data", "ctvlp.evaluation", "ctvlp.volumes")
ALSO_IN_THE_MANUAL = (
    "ctvlp.data.importers:import_dataset",
    "ctvlp.data.labelling:label_manifest",
    "ctvlp.evaluation.localisation:localisation_table",
    "ctvlp.evaluation.segmentation:segmentation_table",
    "ctvlp.models.base.auto_map:registered_class",
    "ctvlp_cli.main:main",
    "ctvlp_cli.train:script_arguments",
)


def arguments(thing):
    """Names in order, with * before those that come by keyword only, and ? after those that have a default."""
    if inspect.isclass(thing) and hasattr(thing, "model_type"):
        own = [base for base in thing.__mro__ if base.__module__.startswith("ctvlp")]
        names = {name for base in own for name in inspect.get_annotations(base)}
        return [f"*{field.name}?" for field in dataclasses.fields(thing) if field.name in names]
    if not (inspect.isclass(thing) or inspect.isfunction(thing) or inspect.ismethod(thing)):
        return []
    if inspect.isclass(thing) and issubclass(thing, Warning):
        return []
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(one.kind.name, "") + one.name + "?" * (one.default is not one.empty)
        for one in inspect.signature(thing).parameters.values()
    ]


def commands():
    return typer.main.get_command(resolve_name("ctvlp_cli.main:app")).commands


def flags(command):
    return [flag for option in command.params for flag in option.opts + option.secondary_opts if flag.startswith("-")]


def members(owner):
    own = [base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("ctvlp")]
    return sorted({name for base in own for name in vars(base) if not name.startswith("_") or name == "__call__"})


if __name__ == "__main__":
    exported = [f"{package}:{name}" for package in PACKAGES for name in import_module(package).__all__]
    for path in [*exported, *ALSO_IN_THE_MANUAL]:
        print(path, *arguments(thing := resolve_name(path)))
        for name in members(thing) if inspect.isclass(thing) else ():
            if inspect.isroutine(member := getattr(thing, name)) or isinstance(member, property):
                print(f"{path}.{name}", *arguments(member))
    for name, command in commands().items():
        print(f"$ {name}", *flags(command))
