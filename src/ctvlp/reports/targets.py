"""A report as a model should learn it: without what one scan cannot show, and perhaps in a fixed order."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import dropwhile, groupby
from typing import NamedTuple

from ctvlp.reports.parsing import MAX_REPORT_LENGTH, parse_report
from ctvlp.reports.reading import pieces, read_sentences
from ctvlp.reports.scope import Stance
from ctvlp.reports.sections import plain_text, split_sections
from ctvlp.reports.sentences import split_sentences
from ctvlp.reports.vocabulary import Vocabulary

_SIGNATURE = re.compile(
    r"\b(?:(?:e-?)?signed|signature|dictated|transcribed|(?-i:Drs?|DR|Prof)"
    r"|(?:reported|read|interpreted|approved|verified|reviewed|authori[sz]ed|authenticated|finali[sz]ed) by"
    r"|(?:radiologist|physician|attending|resident|consultant|registrar|fellow)(?= ?:)"
    r"|(?:attending|consultant|reporting|interpreting|staff) radiologist|I (?:have )?(?:personally|reviewed|agree)"
    r"|(?:discussed with|communicated to|(?:tele)?phoned to)|end of report)\b"
    r"|(?-i:\bM\.?D\b|, D\.?O\b|\b(?:FRCR|FRCPC|FRANZCR|MBBS|MBChB|Ph\.?D)\b)",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(
    r"\b(?:(?:patient|pt|(?:sur|first |last )?name|age|sex|gender|date|time|id|acc|address|phone|ward|provider) ?[:#]"
    r"|(?:mrn|dob|d\.o\.b|date of birth|born|accession|ssn|medical record|(?:hospital|nhs|record|account) n(?:o|umber)"
    r"|patient(?:'s)? (?:name|id)|page \d+ of|called to|notified|informed|radiologist|[a-z]{0,3}\d{6,})\b"
    r"|(?-i:(?:Mrs?|Ms|Miss|MRS)\.? [A-Z]))",
    re.IGNORECASE,
)
_PATIENT_NAME = re.compile(r"\b(?i:name|patient) ?: *((?:[A-Z][\w'-]+\b(?! ?:)[, ^]{0,2}){1,3})")
_LEADS_TO_A_NAME = re.compile(r"(?:[ ,;(–—-]|\b(?:and|w(?:as|ere|hich|ith)|to|by|as|findings?|this|these))+$", re.I)
_PARTS = re.compile(r"([#*]{0,4} ?[^\W\d][\w /&,()-]{0,40}:(?!\d)\**\s*)?(?:(\d{1,2})[.)](?!\d)\s*)?")
_REFERS_BACK = re.compile(r"(?:it|its|they|their|this|these|the largest)\b", re.IGNORECASE)
_OPENS = re.compile("no|there|the", re.IGNORECASE)
_KNOWN = ("term", "lesion", "site", "grade", "laterality", "normal")
_LONGEST_NAME = 6  # words
_LONGEST_COMPARISON = 1000  # characters

# The words with which a report compares its scan with an earlier one.
_EARLIER = "prior|previous|earlier|preceding|last|old|older|former|outside|recent|baseline|comparison"
_KIND = r"(?:chest|thora\w+|abdom\w+|(?:non-?)?contrast|unenhanced|available|dated|screening|plain|\d[\d/.-]*)"
_STUDY = (
    "stud(?:y|ies)|exam(?:ination)?s?|scans?|cta?s?|ctpa|imaging|radiographs?|x-?rays?|films?|mri?|pet|reports?"
    "|tomography|ultrasound|follow-?up"
)
_SEEN = (
    "seen|noted|described|identified|observed|reported|demonstrated|visuali[sz]ed|detected|present|measur(?:ed|ing)"
    "|mentioned|defined|documented|evident"
)
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    "|oct(?:ober)?|(?:nov|dec)(?:ember)?"
)
_DATE = rf"(?:\d{{1,4}}(?:/\d\d?/|\.\d\d?\.|-\d\d?-)\d{{1,4}}|(?:\d\d? )?(?:{_MONTH})\.? \d{{1,4}}|(?:19|20)\d\d)"
_COMPARISONS = (
    rf"(?:from|since|with|to|than|dated|of|on) {_DATE}(?! ?(?:[mc]m|ml|cc|hu)\b)",
    rf"(?:{_EARLIER}) (?:{_KIND} ){{0,3}}(?:{_STUDY})",
    r"(?:to|with|from|since|than|on|versus|vs\.?|as) (?:the )?(?:priors?|previous|before)(?= ?(?:[.,;:)]|$))",
    rf"(?:previously|formerly),? (?:{_SEEN}|\d[\d.]*)|(?:{_SEEN}) (?:previously|before(?! contrast| and after))",
    r"priors|comparisons?(?= ?:)|(?:no|for) comparisons?|comparison (?:is|was) made",
    r"unchanged|(?<!hemodynamically )(?<!haemodynamically )stable|(?:not|has|have) (?:significantly )?changed",
    r"(?:no|without) (?:significant |substantial |appreciable )?(?:interval )?change(?! (?:in|of) calib)",
    r"in the inter(?:val|im)|(?<!short )(?<!short-)(?<!month )interval (?!follow|of\b|ct\b|between|is\b)[a-z]+",
    r"new|newly|no longer|resolved|resolving|re-?demonstrat\w+|re-?identified",
    rf"again (?:{_SEEN})|(?:{_SEEN}) again|persists?|persisting|persistent(?! left(?:-sided)? s(?:uperior|vc))",
    r"improved|improving|improvement|worse|worsened|worsening|progressed|(?:re|pro)gression|regressed",
    r"grown|enlarging|shrunk|ha(?:s|ve) (?:\w+ly )?(?:de|in)creased|(?:de|in)creasing (?:in )?(?:size|number)",
    r"(?:(?:de|in)creased|enlarged|up|down) (?:in size )?from \d[\d.]*",
)
_COMPARISON = re.compile(rf"\b(?:{'|'.join(_COMPARISONS)})(?!\w)", re.IGNORECASE)
"""Stored reporters drop each sentence that this matches, so it must not change."""
_MAY_COMPARE = re.compile(
    r"\b(?:pr(?:ior|evious|ogress)|compar|inter[vi][am]l?\b|again|s(?:ince|table|till|imilar|maller|hrunk)|new|persist"
    r"|unchanged|change[d ]|re(?:solu|solv|mov|gress|-?dem|-?id)|improv|wors|grow|enlarging|(?:de|in)creas(?:ed|ing)"
    r"|l(?:onger|arger|ast)|(?:up|down) from|before|earlier|cleared|disappeared|ago\b|(?:19|20)\d\d|\d+/\d+/)"
)
_WHEN = rf"(?:{_DATE}(?:,? \d{{4}})?(?! ?(?:[mc]m|ml|cc|hu)\b)|\w+ (?:day|week|month|year)s? (?:ago|earlier)|yesterday)"
_DATED = rf"(?: (?:(?:performed|obtained|done) )?(?:(?:of|from|dated|on|in) )?{_WHEN}| of the patient)"
_EXAM = (
    rf"(?:(?:the|an?|his|her|patient's|most|multiple) ){{0,3}}(?:(?:(?:{_EARLIER}) ){{1,2}}(?:{_KIND} ){{0,3}}"
    rf"(?:(?:{_STUDY}|review)\b ?){{1,2}}\b{_DATED}?|(?:{_KIND} |ct )?(?:{_STUDY}){_DATED}|{_WHEN}"
    r"|(?:priors?|previous(?:ly)?|before|comparison)(?=[.,;:)]|$| (?:and|with|there|the)\b))"
)
_VERSUS = r"(?:when |as )?(?:compared|(?:in|by) comparison|relative|according) (?:to|with)|versus|vs\.?"
_THEN = rf"(?:{_VERSUS}|since|from|(?:than|as)(?: (?:{_SEEN}))?(?: on| in)?|to|on|in) {_EXAM}"
_SIZE = r"(?:approximately |about |up to )?\d[\d.]{0,5}(?: ?(?:[mc]m )?x ?\d[\d.]{0,5}){0,2}(?: ?[mc]m)?"
_HOW = r"(?:(?:\w+ly(?<!aly)|somewhat|much|near|almost|overall|further|slight|marked|significant|partial) ){0,3}"
_IN = r"(?: in (?:the |its )?(?:size|number|extent|appearance|position|dimensions)(?: (?:and|or) (?:size|number))?)"
_BE = r"\b(?:there (?:is|are|was|ha(?:s|ve) been) )?"
_PARTLY = (
    "partially|partly|minimally|nearly|largely|mostly|incompletely|only|slightly|barely|hardly|mildly|moderately"
    "|substantially|significantly|almost|somewhat|in part"
)
_CHANGED = (
    r"unchanged|(?<!dynamically )stable|new|improv(?:ed|ing)|wors(?:e|ened|ening)|(?:pro|re)gressed|resolving|shrunk"
    r"|grown|growing|enlarging|(?:de|in)creasing|persist(?:ing|ent(?! left(?:-sided)? s(?:uperior|vc)))"
    r"|re-?(?:demonstrat|identifi)ed|(?:not|little) (?:\w+ly )?changed"
    rf"|(?:{_PARTLY}|not(?: yet| quite)?)(?: \w+ly)? (?:resolved|cleared|disappeared)"
)
_CHANGE = (
    r"(?:partial|incomplete|near(?:.complete)?) (?:resolution|clearing)|improvement|worsening|(?:pro|re)gression|growth"
    rf"|development|re-?demonstration|(?:stable|unchanged) (?:appearance|position|size)|(?:de|in)crease(?={_IN} of)"
)
_GONE = rf"(?!{_PARTLY})(?:\w+ly |since )?(?:resolved|cleared|disappeared|been removed)\b"
_ENDS = r"(?= ?[.,;)]| ?$| (?:and|with|without|but|at|in|on|from|measuring)\b)"


class _Sentence(NamedTuple):
    gap: str  # the white space before it
    label: str  # "FINDINGS: "
    number: str  # "2. "
    words: str


def descriptive_text(report: str, vocabulary: Vocabulary | None = None) -> str:
    """What a report says of its scan: the findings and the impression, without identifiers or a signature.

    A comparison loses its comparing words and keeps its finding. A report that holds nothing else is returned as it is.

    Args:
        report: One report, as it was exported.
        vocabulary: The headings and findings to know. By default the shipped ones.

    Example:
        >>> descriptive_text("MRN: 1234567. HISTORY: Cough. FINDINGS: New large left effusion. Signed by Dr. Poe.")
        'FINDINGS: Large left effusion.'
    """
    vocabulary, report = vocabulary or Vocabulary.default(), plain_text(report)
    description = split_sections(report, vocabulary).description
    anonymous = list(_unsigned(_sentences(description), report, vocabulary))
    wordings = [(sentence, words, _without_comparison(words, vocabulary)) for sentence, words in anonymous]
    text = _reworded((sentence, new) for sentence, _, new in wordings)
    is_cut = any("no new" in old.lower() or (old and not new) for _, old, new in wordings)
    if is_cut and _labels(text, vocabulary) != _labels(description, vocabulary):  # other sentences depended on it
        text = _reworded((sentence, new or old) for sentence, old, new in wordings)
    return report if text and re.findall(r"\w+", text) == re.findall(r"\w+", report) else text


def _unsigned(sentences: list[_Sentence], report: str, vocabulary: Vocabulary) -> Iterator[tuple[_Sentence, str]]:
    """Each sentence, and what is left of its words without names, numbers and signatures."""
    given = re.findall(r"\w{3,}", " ".join(_PATIENT_NAME.findall(report)).lower())
    names, signed = {name for name in given if not vocabulary.index.knows(name)}, False
    for index, sentence in enumerate(sentences):
        text = sentence.label + sentence.words
        marks = [
            *_identifiers(text),
            *(one for one in re.finditer(r"\w+", text if names else "") if one[0].lower() in names),
        ]
        is_bare = not (1 < index < len(sentences) - 2 or sentence.label or sentence.number or text.endswith("."))
        signed = bool(marks) or ((signed or is_bare) and _is_a_stamp(text, signed, vocabulary))
        if any(mark.start() < len(sentence.label) for mark in marks):
            sentence = sentence._replace(label="")
        yield sentence, _around_identifiers(text, len(sentence.label), marks, vocabulary) if signed else sentence.words


@lru_cache(maxsize=4096)  # a hospital's templates repeat about half of its sentences
def _identifiers(text: str) -> tuple[re.Match[str], ...]:
    return (*_SIGNATURE.finditer(text), *_IDENTIFIER.finditer(text))


def _labels(text: str, vocabulary: Vocabulary) -> list[tuple[bool, bool]]:
    report = parse_report(text[:MAX_REPORT_LENGTH], vocabulary.findings, vocabulary, organs=())
    return [(found.present, found.uncertain) for found in report.findings.values()]


def _stated(text: str, vocabulary: Vocabulary, least: Stance = Stance.HEDGED) -> set[tuple[str, bool]]:
    """The findings of any region that one sentence states, and whether it hedges each."""
    readings = (reading for each in vocabulary.all_regions for reading in read_sentences([text], each, ()))
    mentions = (mention for reading in readings for mention in reading.mentions if mention.stance >= least)
    return {(mention.finding, mention.stance is Stance.HEDGED) for mention in mentions}


def _has_kind(text: str, vocabulary: Vocabulary, *kinds: str) -> bool:
    return any(one.hits.get(kind) for each in vocabulary.all_regions for one in pieces(text, each) for kind in kinds)


def _is_a_stamp(text: str, follows_one: bool, vocabulary: Vocabulary) -> bool:
    """Whether a line without a label is a name, a place or a date. "Heart Hospital" is one only below another."""
    if not _is_capitalised(text) or text.lower().startswith(("no ", "findings", "impr", "addend")):
        return False
    if follows_one:
        return not (_stated(text, vocabulary, Stance.DENIED) or _has_kind(text, vocabulary, "normal", "grade"))
    return " " in text and (text.isupper() or text.istitle()) and not _has_kind(text, vocabulary, *_KNOWN, "foreign")


def _around_identifiers(text: str, start: int, marks: list[re.Match[str]], vocabulary: Vocabulary) -> str:
    """What describes the scan in a sentence that names a person: "Large effusion, discussed with Dr. Poe at 3 pm"."""
    before = _LEADS_TO_A_NAME.sub("", text[start : min((mark.start() for mark in marks), default=0)][-600:])
    words = text[max((mark.end() for mark in marks), default=len(text)) :].split()[:150]
    after = " ".join(
        dropwhile(lambda word: not (_OPENS.fullmatch(word) or _has_kind(word, vocabulary, *_KNOWN)), words)
    )
    kept = [before] if _has_kind(before, vocabulary, "term", "lesion", "normal") else []
    kept += [after] if _stated(after, vocabulary, Stance.DENIED) or _has_kind(after, vocabulary, "normal") else []
    return " ".join(f"{part[0].upper()}{part[1:].rstrip('.')}." for part in kept)


@lru_cache(maxsize=4096)
def _without_comparison(words: str, vocabulary: Vocabulary) -> str:
    """The first wording without comparing words that states the same findings. "" if it only names anatomy."""
    if len(words) > _LONGEST_COMPARISON or not _MAY_COMPARE.search(words.lower()):
        return words
    original = " ".join(words.split())
    for is_comparison in (True, False) if _COMPARISON.search(original) else (False,):
        text = original
        for pattern, replacement in _rewrites(is_comparison):
            text = " ".join(pattern.sub(replacement, text).split())
        if text == original:
            break
        if _stated(text, vocabulary) == _stated(words, vocabulary):
            text = text.upper() if words.isupper() else text[:1].upper() + text[1:] if words[0].isupper() else text
            anatomy, parts = ("site", "region", "laterality", "refers_back"), pieces(text, vocabulary)
            is_empty = all(one.has_only(0, len(one.words), *anatomy) for one in parts)
            return "" if is_empty and not _has_kind(text, vocabulary, "term", "lesion") else text
    return words


@cache
def _rewrites(is_comparison: bool) -> list[tuple[re.Pattern[str], str]]:
    """Patterns and their replacements, in order. "Larger" and the like go only where scans are compared."""
    changed = _CHANGED + r"|(?:de|in)creased|larger|smaller|similar|(?:more|less) prominent" * is_comparison
    change = rf"\b{_HOW}(?:{changed})\b{_IN}?(?:,? (?:and|or|to|but) {_HOW}(?:{changed})\b{_IN}?)?"
    grew = rf"\b(?:(?:which )?(?:ha(?:s|ve)|is|are) )?{_HOW}(?:{changed}|\w+creased|enlarged|up|down){_IN}?,? from"
    rules = {
        # The earlier scan, and its sizes.
        rf"^(?:(?:on|in) {_EXAM}.*\b(?:was|were|measured)\b|comparisons?\b|no (?:prior|comparison)s?\b).*": "",
        rf"{grew} {_SIZE}(?: {_THEN})? to (?=\d)": "measures ",
        rf"(?:{grew}|\b(?:previously|formerly)(?: measur\w+)?|{_VERSUS}|(?<=, )was|(?<=\()was) {_SIZE}": "",
        rf"(?<=[(,]) ?{_SIZE} (?:previously|(?:on|in) {_EXAM})": "",
        rf"\b(?:(?:which|that|and) )?(?:was |were )?not (?:previously \w+|(?:\w+ly )?\w+ (?:previously|{_THEN}))": "",
        rf"\b(?:as )?previously (?:{_SEEN})\b|(?<!\bis)(?<!was)(?<!re)(?<!be)(?<!also) (?:{_SEEN}) (?={_THEN})": " ",
        rf"\b{_THEN}|\b(?:in the inter(?:val|im)|(?:once )?again|still|now|newly(?: developed| emerged)?)\b": "",
        r"(?<!short.)(?<!month.)\binterval (?!follow|of\b|ct\b|between|is\b)": "",
        # "No new nodule" leaves the old ones open, so it goes whole.
        rf"{_BE}(?:no|without) (?:\w+ ){{0,2}}(?:new|enlarging|worsening)\b(?:[^;.]* or )?[^,;.]*|\bor new [^,;.]*": "",
        # What has changed is there, and what has gone is denied.
        rf"{_BE}(?:no|without) {_HOW}(?:\w+ )?(?:change|difference|growth|progression)(?: (?:is|was) \w+)?"
        rf"(?:{_IN} of|{_IN}?(?= ?[.,;]| ?$)| in(?! calib)| of)": "",
        rf"{_BE}(?:an? )?{_HOW}(?:{_CHANGE}{'|(?:de|in)crease' * is_comparison})(?:{_IN} of| in| of)\b": "",
        rf"(?:^|(?<=[,;] )|(?<=with )){_BE}(?:complete )?(?:(?:resolution|removal) of|resolved)(?: the| an?)?\b": "no",
        rf"^(?:the )?([^,;]{{1,150}}?) ha(?:s|ve) {_GONE}(?= ?\.?$)": r"no \1",
        rf"\bhas {_GONE}": "is not seen",
        rf"\bhave {_GONE}": "are not seen",
        r"\bno longer\b": "not",
        rf"{change} and (?=normal|unremarkable|within)": "",
        rf"(?<!there )\b(?:(?:is|has|appears|remains)(?: been)? {change}{_ENDS}|persists\b)": "is present",
        rf"(?<!there )\b(?:(?:are|have|appear|remain)(?: been)? {change}{_ENDS}|persist\b)": "are present",
        rf"(?<!\bno )(?<!\bnot )(?:(?<=, )and |\bbut )?{change}(?:[ -]appearing|,(?= \w+ ))?": "",
        r"\b(?:de|in)creased (?=(?:[\w-]+ ){0,3}(?:effusion|pneumothorax|o?edema|atelectasis|consolidation))": "",
        # The links that are left over.
        r"\([ ,;]{0,9}\)|^(?:[ ,;]|(?:and|but|with)\b){1,9}": "",
        r"(?:[ ,;]|\b(?:and|but|with|which (?:is|are))\b){1,9}(?=[.;)]|$)| (?=,)|, ?(?=,)|(?<=\() ": "",
        r"\ba(?= [aeio])": "an",
        r"\ban(?= [^aeiou8\W1])": "a",
    }
    return [(re.compile(pattern, re.IGNORECASE), replacement) for pattern, replacement in rules.items()]


def without_unseen(report: str, *, comparisons: bool = True, signatures: bool = True) -> str:
    """The targets of stored reporters: `report` without each whole sentence that compares scans, or signs it."""
    listed, kept = split_sections(report, Vocabulary.default()).texts.get("comparison", ""), []
    signed = in_list = False
    for sentence in _sentences(report):
        text = " ".join((sentence.label + sentence.words).split())
        is_stamp = signed and _is_capitalised(text) and not text.lower().startswith(("no ", "findings", "impr"))
        signed = signatures and bool(_SIGNATURE.search(text) or (is_stamp and not parse_report(text).recognised))
        in_list = bool(_COMPARISON.search(sentence.label)) or (in_list and not sentence.label and text in listed)
        goes = signed or (comparisons and (in_list or _COMPARISON.search(text)))
        kept.append((sentence._replace(words=text), "") if goes else (sentence, sentence.words))
    return _reworded(kept)


def _reworded(wordings: Iterable[tuple[_Sentence, str]]) -> str:
    """Leave out the sentences worded as "". A heading stays while it has one left, and a list is renumbered."""
    kept, heading, missing = [], None, 0
    for sentence, words in wordings:
        if sentence.label or sentence.number.startswith(("1.", "1)")):
            heading, missing = (None if sentence.label else heading), 0
        if sentence.words and not words:
            stays = sentence.label and not (_COMPARISON.search(sentence.label) or _SIGNATURE.search(sentence.label))
            heading, missing = sentence if stays else heading, missing + bool(sentence.number)
            continue
        if sentence.number and missing:
            number = int(sentence.number.rstrip()[:-1])
            sentence = sentence._replace(number=sentence.number.replace(str(number), str(max(number - missing, 1))))
        kept.append(_Sentence(*(heading or sentence)[:2], sentence.number, words))
        heading = None
    return "".join(map("".join, kept)).strip()


def in_finding_order(report: str, findings: Sequence[str], *, keep_opening: bool = False) -> str:
    """`report` with the sentences under each heading in the order of `findings`. Those that name none come last.

    A sentence that starts with "it" or the like moves with the one before it. With `keep_opening`, a first sentence
    that names no finding stays first, since the rest may describe what it introduces.
    """
    sentences = _sentences(report)
    keys: list[tuple[int, int]] = []
    for sentence in sentences:
        section, rank = keys[-1] if keys else (0, len(findings))
        if sentence.label or not _REFERS_BACK.match(sentence.words):
            found = parse_report(sentence.words, findings, organs=()).findings.values()
            rank = next((index for index, finding in enumerate(found) if finding.mentioned), len(findings))
            rank = -1 if keep_opening and not keys and rank == len(findings) else rank
        keys.append((section + bool(sentence.label), rank))
    ordered: list[_Sentence] = []
    for _, group in groupby(range(len(sentences)), key=lambda index: keys[index][0]):
        places = list(group)
        for place, index in zip(places, sorted(places, key=keys.__getitem__), strict=True):
            ordered.append(sentences[place]._replace(words=sentences[index].words))
    return "".join(map("".join, ordered)).strip()


def _sentences(report: str) -> list[_Sentence]:
    sentences: list[_Sentence] = []
    position = 0
    for text in split_sentences(report):
        start = report.index(text, position)
        parts = _PARTS.match(text)
        assert parts is not None
        label = parts.group(1) or ""
        sentence = _Sentence(report[position:start], label, text[len(label) : parts.end()], text[parts.end() :])
        if sentences and not sentences[-1].words and not label:  # a heading or a number that stood alone
            gap, label, number, _ = sentences.pop()
            if number:
                sentence = _Sentence(gap, label, number + sentence.gap, text)
            else:
                sentence = sentence._replace(gap=gap, label=label + sentence.gap)
        sentences.append(sentence)
        position = start + len(text)
    return sentences


def _is_capitalised(text: str) -> bool:
    words = re.findall(r"[^\W\d]{2,}", text)
    return len(words) <= _LONGEST_NAME and sum(word.islower() for word in words) <= 1 + any(map(str.isdigit, text))
