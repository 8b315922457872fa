"""What a zero-shot label asks for: a finding, a side, a negation, or a comparison with other studies."""

import re
from collections.abc import Sequence

from ctvlp.reports.concepts.lexicon import WORD, is_shipped, regions_by_stem, stem
from ctvlp.reports.concepts.phrases import SIZES, label_parts
from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import name_key, split_words

_NEGATION = re.compile(
    r"\b(?:no|not|none|never|neither|nor|nil|without|w o|absent|absence|negative|neg|lacks?|lacking|normal|unremarkable"
    r"|exclud\w+|ruled? out|resolved|resolution|(?:free|clear|devoid) (?:of|from))\b|\bfree$"
)
_OTHER_TIME = re.compile(
    r"\b(?:new|newly|stable|unchanged|worse\w*|improv\w+|progress\w+|growing|history|hx|risk|future|persistent)\b"
)
_SIDE_AS_ANATOMY = re.compile(
    r"\b(?:left|right)(?: sided)? (?=atri|ventric|heart|main|anterior descending|circumflex|coronary|aortic)"
)
_PART_OF_AN_ORGAN = re.compile(r"\b(pancreatic|femoral|humeral) (?:head|neck)\b|\b(?:head|neck) of the\b")
_DISEASE = re.compile(r"\w{5,}(?:itis|osis|iasis|ectasis|oma|pathy|megaly|cele|ectomy|ostomy|otomy|plasia|malacia)s?")
_ROOT = 5  # letters that "splenosis" shares with "splenic"
_QUALIFIER = re.compile(
    r"\b(?:an?|left|right|sided|bilateral|both|small|mild|moderate|large|severe|(?:in|on|of) (?:the|both)"
    r"(?: left| right)? (?:lung|side)s?|on the)\b"
)


def _plain(label: str) -> str:
    return " ".join(split_words(label))


def is_negated(label: str, vocabulary: Vocabulary) -> bool:
    """ "No effusion" is. "Surgically absent gallbladder" and "Non-calcified nodule" name findings."""
    words = _plain(label)
    is_non_finding = words.startswith("non ") and vocabulary.knows(words.removeprefix("non "))
    denies = is_non_finding or _NEGATION.search(words.replace("surgically absent", ""))
    return bool(denies) and not vocabulary.knows(label)


def needs_other_studies(label: str) -> bool:
    """Whether a label asks what one scan cannot show, as "New nodule" does."""
    return bool(_OTHER_TIME.search(_plain(label)))


def names_a_side(label: str) -> bool:
    """Whether a label tells left from right. "Left atrial enlargement" names a chamber, and no side."""
    return bool(label_parts(_SIDE_AS_ANATOMY.sub("", _plain(label)))[1] - {"bilateral", *SIZES})


def finding_of(label: str, vocabulary: Vocabulary) -> tuple[str, frozenset[str]]:
    """The `name_key` of the finding that a label names, and the side and size that the label adds to it."""
    if not (name := vocabulary.canonical(label)) and (name := vocabulary.canonical(_QUALIFIER.sub("", _plain(label)))):
        return name_key(name), label_parts(label)[1]
    return name_key(name or label), frozenset()


def foreign_to_region(label: str, region: str, findings: Sequence[str]) -> str | None:
    """Why a label is no finding that a report of `region` would state, or None if it is one.

    The words of `findings` count as the region's: an abdominal CT shows the lung bases.
    """
    shipped, abnormal, anatomy = Vocabulary.default(region), regions_by_stem("findings"), regions_by_stem("anatomy")
    name = finding_of(label, shipped)[0]
    is_listed = name in {finding_of(finding, shipped)[0] for finding in (*findings, *shipped.default_findings)}
    if is_listed or label_parts(label)[0] in {label_parts(finding)[0] for finding in findings}:
        return None
    allowed = {stem(word) for finding in findings for word in split_words(finding)}
    names_a_finding, is_elsewhere = shipped.knows(name), shipped.region_of(name) not in (None, "chest", region)
    for word in WORD.findall(_PART_OF_AN_ORGAN.sub(r"\1", _plain(label))):
        regions = abnormal.get(stem(word)) or _regions_of_disease(word)
        names_a_finding |= bool(regions)
        if not regions and not is_shipped(word):
            return f"{word!r} is not a word of radiology that ctvlp knows"
        is_elsewhere |= stem(word) not in allowed and region not in (regions or anatomy.get(stem(word), {region}))
    if is_elsewhere:
        return f"it was trained on the {region}, and that is a finding of another region"
    return None if names_a_finding else "that names no finding"


def _regions_of_disease(word: str) -> set[str]:
    """For a disease that the lexicon lacks, the regions of the words with its root."""
    tables = map(regions_by_stem, ("findings", "anatomy")) if _DISEASE.fullmatch(word) else ()
    return set().union(*(regions for table in tables for one, regions in table.items() if one[:_ROOT] == word[:_ROOT]))
