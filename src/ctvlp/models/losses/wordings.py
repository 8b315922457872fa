"""Ways to word a mined concept, so that a model learns the concept and not one spelling of it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from ctvlp.reports.concepts import Concept
from ctvlp.reports.concepts.phrases import LOBES, label_parts
from ctvlp.reports.concepts.words import stem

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
    """One of the reports' own phrases, a rare one more often than they use it, with chance changes that keep its sense.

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
    if rng.random() < _CHANCE and (own := relatives.get(stem(words[at := rng.integers(len(words))]))):
        words[at] = pick(own)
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
