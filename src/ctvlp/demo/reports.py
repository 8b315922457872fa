"""A phantom's report: true to the image, and worded differently each time.

Some wordings never appear, so that prompts built from them test a model on language it has not seen: "demonstrates",
"free of", "evidence of", "positive for", "negative for", "confirmed" and "ruled out".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctvlp.demo.findings import FINDINGS, Lesion

_UNMENTIONED, _HEDGED = 0.35, 0.1  # of the absent findings, and of the mild ones


@dataclass(frozen=True)
class _Wording:
    """`{}` in a size is the measurement."""

    synonyms: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()
    place: str = ""
    normal: tuple[str, ...] = ()  # ways to deny the finding without naming it
    severity: tuple[tuple[str, ...], ...] = (("mild",), ("moderate",), ("severe", "marked"))


_BY_SIZE = (("mild", "small"), ("moderate",), ("severe", "large"))
_BY_SPREAD = (("mild",), ("moderate",), ("severe", "extensive"))
_WORDING = {
    "Arterial wall calcification": _Wording(
        ("aortic wall calcification",), ("over a length of {}", "extending for {}"), "in the descending aorta"
    ),
    "Cardiomegaly": _Wording(
        ("cardiac enlargement",),
        ("with a transverse diameter of {}", "measuring {} across"),
        normal=("Heart size is normal.", "The heart is not enlarged."),
    ),
    "Hiatal hernia": _Wording(("sliding hiatal hernia",), ("measuring {}", "{} in width"), severity=_BY_SIZE),
    "Emphysema": _Wording(("bullous emphysema",), severity=_BY_SPREAD),
    "Lung nodule": _Wording(("pulmonary nodule",), ("the largest measuring {}", "up to {} in diameter")),
    "Lung opacity": _Wording(("ground-glass opacity",), severity=_BY_SPREAD),
    "Pleural effusion": _Wording(("pleural fluid",), ("{} in depth", "measuring {} in thickness"), severity=_BY_SIZE),
    "Consolidation": _Wording(("airspace consolidation",), ("{} in height", "measuring {} craniocaudally")),
}
_NODULE_COUNTS = ("a few", "several", "numerous")
_COUNTABLE = ("hernia", "nodule", "effusion")

# A frame takes the finding, the verb that agrees with it, and where it is.
_AFFIRMED = (
    "{what} {be} present{where}",
    "{what} {be} present{where}",
    "there {be} {what}{where}",
    "{what} {be} seen{where}",
    "{what} {be} noted{where}",
    "{what} {was} observed{where}",
    "{what} {was} detected{where}",
    "{what}{where}",
)
_HEDGES = ("possible {what}{where}", "{what} {be} suspected{where}", "there may be {what}{where}")
_DENIED = (
    "{} is not present",
    "{} is not present",
    "there is no {}",
    "no {}",
    "no {} is seen",
    "{} is absent",
    "{} was not detected",
    "{} was not observed",
)
_DENIED_PAIR = ("no {} or {}", "there is no {} or {}", "{} and {} were not detected")
_FILLERS = (
    "The trachea is patent.",
    "The thoracic spine is intact.",
    "The chest wall is unremarkable.",
    "The aorta is of normal caliber.",
    "The upper abdomen is unremarkable.",
)


def write_report(lesions: Mapping[str, Lesion], rng: np.random.Generator) -> str:
    """State every finding in `lesions`, and deny most of the others."""
    sentences = [_affirm(name, lesion, rng) for name, lesion in lesions.items()]
    denied = [str(name) for name in rng.permutation(FINDINGS) if name not in lesions and rng.random() > _UNMENTIONED]
    while denied:
        if len(denied) > 1 and rng.random() < 0.15:
            sentences.append(_sentence(_pick(_DENIED_PAIR, rng).format(denied.pop().lower(), denied.pop().lower())))
        else:
            sentences.append(_deny(denied.pop(), rng))
    sentences += rng.choice(_FILLERS, rng.integers(0 if sentences else 1, 3), replace=False).tolist()
    body = " ".join(rng.permutation(sentences))
    return f"TECHNIQUE: Chest CT with contrast.\nFINDINGS: {body}" if rng.random() < 0.2 else body


def _affirm(name: str, lesion: Lesion, rng: np.random.Generator) -> str:
    wording, term = _WORDING[name], _term(name, rng)
    plural = name == "Lung nodule"
    severity = _NODULE_COUNTS[lesion.grade - 1] if plural else _pick(wording.severity[lesion.grade - 1], rng)
    hedged = lesion.grade == 1 and rng.random() < _HEDGED
    frame = _pick(_HEDGES if hedged else _AFFIRMED, rng)

    words, where = [severity] if rng.random() < 0.75 else [], ""
    if lesion.side and (name == "Pleural effusion" or rng.random() < 0.2):
        words.append(_pick((lesion.side, f"{lesion.side}-sided"), rng) if lesion.side != "bilateral" else "bilateral")
    elif lesion.side and rng.random() < 0.7:
        where = " in both lungs" if lesion.side == "bilateral" else f" in the {lesion.side} lung"
    elif wording.place and rng.random() < 0.4:
        where = f" {wording.place}"
    if lesion.size and rng.random() < 0.5:
        size = f"{lesion.size:.0f} mm" if rng.random() < 0.6 else f"{lesion.size / 10:.1f} cm"
        where += ", " + _pick(wording.sizes, rng).format(size)

    what = " ".join([*words, term + "s" * plural])
    if frame.startswith("there") and what.endswith(_COUNTABLE):
        what = f"a {what}"
    if frame.startswith("possible"):
        what = what.removeprefix("a few ")
    be, was = ("are", "were") if plural else ("is", "was")
    return _sentence(frame.format(what=what, where=where, be=be, was=was))


def _deny(name: str, rng: np.random.Generator) -> str:
    if _WORDING[name].normal and rng.random() < 0.25:
        return _pick(_WORDING[name].normal, rng)
    return _sentence(_pick(_DENIED, rng).format(_term(name, rng)))


def _term(name: str, rng: np.random.Generator) -> str:
    return name.lower() if rng.random() < 0.8 else _pick(_WORDING[name].synonyms, rng)


def _pick(options: Sequence[str], rng: np.random.Generator) -> str:
    return options[int(rng.integers(len(options)))]


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."
