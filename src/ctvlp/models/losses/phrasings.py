"""Sentences that affirm or deny a finding or a mined concept: zero-shot's prompts, and the statement losses' inputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ctvlp.errors import InputError
from ctvlp.reports.concepts import Concept
from ctvlp.reports.concepts.lexicon import stem
from ctvlp.reports.concepts.phrases import LOBES, label_parts

_SIDES = ("present", "absent")
Prompts = Sequence[str] | Mapping[str, Sequence[str]]

# The wordings of `evaluation.HELD_OUT_PROMPTS` stay out of this list, so that they measure new wording.
PHRASINGS = (
    ("{} is present.", "{} is not present."),
    ("There is {}.", "There is no {}."),
    ("{}.", "No {}."),
    ("{} is seen.", "No {} is seen."),
    ("{} was detected.", "{} was not detected."),
    ("{} is observed.", "{} is not observed."),
    ("{} is noted.", "{} is absent."),
    ("{} has been identified.", "{} has been excluded."),
    ("{} has been established.", "{} has been dismissed."),
    ("{} is evident.", "{} is not evident."),
    ("{} is proven.", "{} is disproven."),
    ("{} can be seen.", "{} cannot be seen."),
    ("{}: yes.", "{}: none."),
    ("Signs of {}.", "No signs of {}."),
    ("Presence of {}.", "Absence of {}."),
    ("Findings of {}.", "Lack of {}."),
    ("Consistent with {}.", "Nothing to suggest {}."),
    ("Remarkable for {}.", "Unremarkable for {}."),
    ("Definite {}.", "Without {}."),
    ("The study shows {}.", "The study shows no {}."),
    ("The examination reveals {}.", "The examination is clear of {}."),
    ("The images display {}.", "The images are devoid of {}."),
    ("The patient has {}.", "The patient does not have {}."),
    ("CT with {}.", "CT without {}."),
)


def prompt_pair(prompts: Sequence[str]) -> tuple[str, str]:
    """A user's "present" and "absent" templates, checked."""
    templates = list(prompts) if isinstance(prompts, list | tuple) else []
    if len(templates) != 2 or not all(isinstance(t, str) and "{}" in t for t in templates) or len(set(templates)) < 2:
        remedy = 'Give two different sentences with {} for the finding: ("There is {}.", "There is no {}.").'
        raise InputError(f"cannot be {prompts!r}", remedy, source="prompts")
    return templates[0], templates[1]


def checked_prompts(prompts: Prompts) -> list[str] | dict[str, list[str]]:
    """A processor's `prompts` as they are saved: one pair, or a list of templates for each side."""
    if not isinstance(prompts, Mapping):
        return list(prompt_pair(prompts))
    if set(prompts) != set(_SIDES) or not all(isinstance(side, list | tuple) and side for side in prompts.values()):
        raise InputError(
            f"cannot be {prompts!r}", "Give a list under `present` and one under `absent`.", source="prompts"
        )
    for pair in product(*prompts.values()):
        prompt_pair(pair)
    return {side: list(prompts[side]) for side in _SIDES}


def templates_of(prompts: Any) -> list[str]:
    """Every template of a pair, a list of pairs or a dict of lists, in order."""
    if isinstance(prompts, Mapping):
        return [template for side in _SIDES for template in prompts[side]]
    return np.ravel(prompts).tolist()


def _one_pair(prompts: Prompts, rng: np.random.Generator) -> Sequence[str]:
    return [str(rng.choice(prompts[side])) for side in _SIDES] if isinstance(prompts, Mapping) else prompts


def fill(template: str, finding: str) -> str:
    return template.replace("{}", finding)


def draw_statements(
    findings: Sequence[str], prompts: Prompts, studies: int, phrasings: int, rng: np.random.Generator
) -> list[str]:
    """For each study and finding in turn, an "absent" and a "present" sentence.

    A batch shares `phrasings` wordings of each statement, which bounds the text that a step must encode. Half
    are the processor's `prompts`: one constant wording gives the vision tower a fixed target early on.
    """
    columns = []
    for finding in findings:
        pairs = []
        for index in rng.choice(len(PHRASINGS), phrasings):
            name = finding.lower() if rng.random() < 0.5 else finding
            templates = _one_pair(prompts, rng) if rng.random() < 0.5 else PHRASINGS[index]
            pairs.append([fill(template, name) for template in reversed(templates)])
        columns.append([pairs[index] for index in rng.integers(phrasings, size=studies)])
    return [sentence for study in zip(*columns, strict=True) for pair in study for sentence in pair]


def draw_phrasing(prompts: Prompts, rng: np.random.Generator) -> Sequence[str]:
    """A "present" and an "absent" template: half of the time the processor's `prompts`."""
    return _one_pair(prompts, rng) if rng.random() < 0.5 else PHRASINGS[rng.integers(len(PHRASINGS))]


_QUALIFIED = {
    "": ("{}",),
    "left": ("left {}", "left-sided {}", "{} on the left"),
    "right": ("right {}", "right-sided {}", "{} on the right"),
    "bilateral": ("bilateral {}", "{} on both sides"),
    "small": ("small {}", "mild {}", "minimal {}", "slight {}"),
    "moderate": ("moderate {}",),
    "large": ("large {}", "severe {}", "extensive {}", "marked {}"),
    **{lobe: (f"{lobe} {{}}", f"{{}} in the {lobe}") for lobe in LOBES},
}
_GENERIC = ("lesion", "area", "appearance", "change", "focus", "pattern", "finding", "process", "abnormality")
_CHANCE = 0.3
_SUBJECT_CHANCE = 0.5


def draw_wordings(
    concept: Concept,
    qualifiers: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    rng: np.random.Generator,
    subjects: Sequence[str] = (),
) -> list[str]:
    """One of the reports' phrases, a rare one more often than they use it, with chance changes that keep its sense.

    All `qualifiers` get the same phrase, so that their sentences differ in nothing else. Without the changes, one
    word that training never met outweighs the word that matters: "solid lesion" reads as abnormal. `subjects`
    are the words for what nearly every scan has, such as "nodule" in a cohort of nodules. They come and go too.
    """

    def pick(options: Sequence[str]) -> str:
        return options[int(rng.integers(len(options)))]

    shares = np.sqrt(list(concept.wordings.values()))
    words = list(concept.wordings)[int(rng.choice(len(shares), p=shares / shares.sum()))].split()
    known, relatives = _whole_words(tokenizer)
    if rng.random() < _CHANCE and label_parts(" ".join(words[:-1]))[0] >= set(concept.stems):
        words.pop()  # "solid nodule" is about "solid"
    if concept.is_taught and subjects and rng.random() < _SUBJECT_CHANCE:
        if words[-1] in subjects and words[:-1]:
            words.pop()
        elif rng.random() < 0.5:
            words.append(pick(subjects))
    if rng.random() < _CHANCE and (same_stem := relatives.get(stem(words[at := rng.integers(len(words))]))):
        words[at] = pick(same_stem)
    if rng.random() < _CHANCE:
        words.append(pick(_GENERIC))
    for _ in range(2):
        if rng.random() < _CHANCE and known:
            words.insert(rng.choice([0, len(words)]), pick(known))
    form, has_article, names = rng.integers(12), rng.random() < _CHANCE, []
    for forms in map(_QUALIFIED.__getitem__, qualifiers):
        name = forms[form % len(forms)].replace("{}", " ".join(words))
        names.append((f"{'an' if name[0] in 'aeiou' else 'a'} {name}" if has_article else name).capitalize())
    return names


@lru_cache(maxsize=2)
def _whole_words(tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], dict[str, list[str]]]:
    """The tokenizer's longer words, which hold few negations and sides; and the same by their stems."""
    tokens = (token.lstrip("Ġ▁") for token in tokenizer.get_vocab())
    words = sorted({word for word in tokens if len(word) > 5 and word.isascii() and word.isalpha() and word.islower()})
    relatives = defaultdict(list)
    for word in words:
        relatives[stem(word.removesuffix("ly"))].append(word)
    return words, dict(relatives)
