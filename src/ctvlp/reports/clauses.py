"""Cut a sentence into phrases and clauses.

A phrase runs from one link (a comma, "and", "with", "but") to the next. It is LISTED with the phrase before it and
shares that list's cue, is ATTACHED to the same subject, or starts a NEW clause.
"""

from bisect import bisect_right
from collections.abc import Set
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter, itemgetter

from ctvlp.reports.vocabulary import UNSTATED, Vocabulary
from ctvlp.reports.words import Hit, Span, is_adjective, is_adverb, is_filler, longest, millimetres

NEW, ATTACHED, LISTED = "new", "attached", "listed"
CUES_BEFORE = frozenset({"negation_before", "hedge_before", "likely", "aside_before", "advice", "unassessed_before"})
CUES_AFTER = frozenset({"negation_after", "hedge_after", "aside_after", "unassessed_after"})
HEADS = frozenset({"term", "lesion"})
_MARKS = {",": ",", ";": "clause_break", ":": ":", "?": "?", "(": "(", ")": ")"}
_LIST_LINKS = frozenset({",", "and", "or", "with"})
_LINKS = _LIST_LINKS | {":", "which", "clause_break"}
_OPENERS = frozenset({"clause_start", "negation_before"})
_DETERMINERS, _HEDGES = frozenset({"article", "definite"}), frozenset({"hedge_before", "likely"})
_VERBS = CUES_AFTER | {"verb", "clause_start"}
_SHAPING = _LINKS | _OPENERS | _VERBS | _DETERMINERS
_PREDICATES = CUES_AFTER | {"verb", "neutral", "negation_adjacent"}
_KINDS = ("term", "lesion", "site", "normal", "laterality", "continuing", "focal", "solid_organ", "refers_back")
_LONGEST_LABEL = 7


@dataclass(slots=True, eq=False)
class Phrase:
    start: int  # of its links
    first: int  # after its links
    end: int
    links: frozenset[str] = frozenset()
    opening: str = ""  # the role of its first word
    kinds: Set[str] = frozenset()  # its roles, and the kinds of thing that it names
    verb: int | None = None
    subject: int = 0  # where the subject of its verb starts, which may be a list of several phrases
    is_predicate: bool = False  # it has no subject: "and is enlarged", ", now resolved"
    is_modifier: bool = False  # it waits for its noun: the "pleural" of "pleural or pericardial effusion"
    is_particular: bool = False  # it is worded as something seen: "a nodule", "small effusion"
    is_placed: bool = False  # "left effusion", "diffuse scarring", "the nodule"
    tie: str = NEW


class Sentence:
    """`roles[i]` is the kind of cue that starts at word i: "" for a plain word and "+" within a cue."""

    def __init__(self, words: list[str], vocabulary: Vocabulary) -> None:
        self.words, self.hits = words, vocabulary.index.find(words)
        self.sites = longest(self.hits["site"])
        if "exam" in self.hits:  # "the abdominal CT" is no place
            self.sites = [hit for hit in self.sites if not self.has("exam", hit[1], hit[1] + 1)]
        self.site_names = frozenset([site for _, _, site in self.sites])
        self.label_end = words.index(":") if ":" in words[: _LONGEST_LABEL + 1] else 0
        self.roles: list[str] = []
        self.stances: list = []  # filled in by `scope.stance_on`

    def analyse(self) -> None:
        """Fill in the roles, grades, phrases and clauses. Most sentences name no finding and never need them."""
        if self.roles:
            return
        roles = list(map(_MARKS.get, self.words, repeat("")))
        for start, end, cue in longest(self._cues()):
            roles[start] = cue
            if end > start + 1:
                roles[start + 1 : end] = "+" * (end - start - 1)
        for at in [at for at, role in enumerate(roles) if (role == "verb" or role in _DETERMINERS) and at]:
            if roles[at] == "verb":  # "may represent" is one cue
                roles[at] = "plain" if roles[at - 1 - (self.words[at - 1] == "also")] in _HEDGES else "verb"
            elif self.words[at - 1][-1] == "s" and not (roles[at - 2] + roles[at - 1] or self.has_head(at - 1, at)):
                roles[at - 1] = "verb"  # an unlisted one shows by its object: "involves the lingula"
        self.grades = [hit for hit in longest(self.hits["grade"]) if roles[hit[0]] != "plain"]
        self.outer_roles, self.brackets = list(roles), list[list[Phrase]]()
        while "(" in self.outer_roles:  # what is in brackets is read apart
            start = self.outer_roles.index("(")
            end = roles.index(")", start) if ")" in roles[start:] else len(roles)
            self.outer_roles[start:end] = "+" * (end - start)
            self.brackets += [_cut(self, roles, start + 1, end)] if end > start + 1 else []
        self.phrases = _cut(self, self.outer_roles, 0, len(roles))
        starts = [phrase.start for phrase in self.phrases if phrase.tie == NEW]
        self.clauses = list(map(Span, starts, [*starts[1:], len(roles)]))
        self.roles = roles  # last, since threads may share a sentence

    def _cues(self) -> list[Hit]:
        """The cues, and those that a negator and a verb make: "not seen", "cannot be entirely excluded"."""
        cues = list(self.hits["cue"])
        for start, at, _ in self.hits.get("negator", ()):
            while at < len(self.words) and (is_adverb(self.words[at]) or self.has("auxiliary", at, at + 1)):
                at += 1
            cues += [(start, end, cue) for first, end, cue in self.hits["negated"] if start < first <= at]
        return sorted(cues, key=lambda hit: hit[:2]) if "negator" in self.hits else cues

    def phrase(self, position: int) -> Phrase:
        return self.phrases[bisect_right(self.phrases, position, key=attrgetter("end"))]

    def clause(self, position: int) -> Span:
        return self.clauses[bisect_right(self.clauses, position, key=itemgetter(1))]

    def has(self, kind: str, start: int, end: int) -> bool:
        for hit in self.hits.get(kind, ()):
            if hit[0] >= start:
                return hit[0] < end
        return False

    def has_head(self, start: int, end: int) -> bool:
        return self.has("term", start, end) or self.has("lesion", start, end)

    def has_only(self, start: int, end: int, *kinds: str) -> bool:
        """Whether these words are all cues, numbers, fillers such as "size", or phrases of the given kinds."""
        known = {at for kind in ("cue", *kinds) for a, b, _ in self.hits.get(kind, ()) for at in range(a, b)}
        return all(at in known or is_filler(self.words[at]) for at in range(start, end))

    def is_graded(self, start: int, end: int) -> bool:
        """Whether these words give a severity, a count or a size, as only something that is there has."""
        for at, _, (scale, _) in self.grades:
            if start <= at < end and scale in ("severity", "count"):
                return True
        return any(map(millimetres, self.words[start:end]))

    def is_place(self, phrase: Phrase) -> bool:
        """Whether all that a phrase names is a place: "and both kidneys", "and the coronary arteries are seen"."""
        if phrase.is_predicate or phrase.is_particular or phrase.kinds & {*HEADS, "normal"}:
            return False
        return self.has_only((phrase.verb or phrase.end) - 1, phrase.end, "site", "region", "laterality")


def cue_end(roles: list[str], position: int) -> int:
    end = position + 1
    while end < len(roles) and roles[end] == "+":
        end += 1
    return end


def _cut(sentence: Sentence, roles: list[str], start: int, end: int) -> list[Phrase]:
    """The phrases between two positions, each with its subject and its tie to those before it."""
    phrases = [last := Phrase(start, start, end)]
    for at in [at for at in range(start, end) if roles[at] in _SHAPING or roles[at - 1] == "verb"]:
        role = roles[at]
        runs_on = (role in _DETERMINERS or roles[at - 1] == "verb") and _is_unlinked_clause(sentence, roles, at)
        if at > last.first and (runs_on or role in _LINKS or role in _OPENERS):
            last.end = at
            phrases.append(last := Phrase(at, at, end, frozenset(["clause_break"] * runs_on)))
        if role in _LINKS:
            last.links, last.first = last.links | {role}, min(cue_end(roles, at), end)
        elif role in _VERBS and last.verb is None and not sentence.has("previously", at - 1, at):
            last.verb = at
    if last.first == 0:  # a single phrase, as half of all sentences are
        return phrases
    verbs: dict[int, Phrase] = {}  # for each phrase that is part of a subject, the phrase with its verb
    for index, phrase in enumerate(phrases):
        _describe(sentence, roles, phrase)
        phrase.subject = phrases[index - 1].subject if phrase.is_predicate and index else phrase.first
        if phrase.verb is not None and not phrase.is_predicate:
            first = _subject_start(sentence, roles, phrases, index)
            phrase.subject, verbs = phrases[first].first, verbs | dict.fromkeys(range(first, index + 1), phrase)
    listed = 0
    for index, phrase in enumerate(phrases[1:], 1):
        phrase.tie = _tie(sentence, roles, phrases[listed:index], phrases[index:], verbs.get(index))
        listed = listed if phrase.tie == LISTED else index
    return phrases


def _is_unlinked_clause(sentence: Sentence, roles: list[str], at: int) -> bool:
    """Whether a new subject and verb follow without a link: "although no mass is seen the heart is large"."""
    if roles[at - 1] == "verb" and sentence.words[at - 1].endswith(("ed", "seen", "ent")):
        is_subject = roles[at] in _DETERMINERS or sentence.has_head(at, at + 1) or sentence.is_graded(at, at + 1)
    else:
        is_subject = roles[at] in _DETERMINERS and not roles[at - 1] and sentence.has_head(at - 1, at)
    return is_subject and next((role for role in roles[at:] if role in _VERBS or role in _LINKS), "") in _VERBS


def _describe(sentence: Sentence, roles: list[str], phrase: Phrase) -> None:
    words, first, last, end = sentence.words, phrase.first, phrase.end - 1, phrase.end
    named = [kind for kind in _KINDS if kind in sentence.hits and sentence.has(kind, first, end)]
    phrase.kinds = {*roles[first:end], *named}
    at = first
    while at < end and not roles[at] and is_adverb(words[at]):
        at += 1
    if at == end:
        phrase.is_predicate = True
        return
    is_participle = not roles[at] and words[at].endswith("ed") and (at + 1 == end or roles[at + 1] != "")
    phrase.opening, phrase.is_predicate = roles[first], is_participle or roles[at] in _PREDICATES
    if phrase.verb is None and words[last].endswith("ed") and phrase.kinds & {"site", "negation_adjacent"}:
        phrase.verb = last  # "spleen enlarged", "effusion resolved"
    if not (sentence.has("normal", last, end) or sentence.has_head(last, end)):
        is_bare, is_adjectival = phrase.verb is None and not phrase.kinds & HEADS, is_adjective(words[last])
        is_grade = words[last].endswith("ed") or sentence.has("grade", last, end) or sentence.has("side", last, end)
        dangles = "preposition" in roles[phrase.verb or first : end] or (not phrase.verb and "site" in phrase.kinds)
        phrase.is_modifier = (is_bare and (is_grade or is_adjectival)) or (is_adjectival and dangles)
    end = phrase.verb or end
    is_spread = bool([at for at, _, (_, value) in sentence.grades if first <= at < end and value > 0])
    is_graded = sentence.is_graded(first, end)
    phrase.is_particular = is_graded or roles[first] == "article" or sentence.has("continuing", first, end)
    phrase.is_placed = roles[first] == "definite" or is_spread or sentence.has("laterality", first, end)


def _subject_start(sentence: Sentence, roles: list[str], phrases: list[Phrase], index: int) -> int:
    """The first phrase of the list that is the subject of a verb: "nodules, masses and effusions are not seen"."""
    verb, is_list = phrases[index].verb or 0, False
    takes_any = sentence.has("previously", 0, verb) or sentence.words[verb] == "have" or _is_bare_verb(roles, verb)
    while index and phrases[index].opening not in _OPENERS:
        phrase, before, links = phrases[index], phrases[index - 1], phrases[index].links
        is_serial = links != {",", "and"} or (before.links == {","} and not is_list)  # only three items have that comma
        if before.verb is not None or before.kinds & CUES_BEFORE or links - _LIST_LINKS or not is_serial:
            break
        if not ("or" in links or before.is_modifier or _completes(sentence, before, phrase)):
            is_parallel = phrase.opening not in _DETERMINERS or before.opening == phrase.opening
            is_item = is_parallel and not (before.is_particular or (before.is_placed and links != {"and"}))
            # A list has one "and", after its commas, and a plural verb.
            is_sound = links == {","} if is_list else links != {","} and sentence.words[verb] not in ("is", "has")
            if not (is_sound and (is_item or takes_any)) or "normal" in before.kinds:
                break
        is_list, index = is_list or bool(links & {"and", "or"} and not before.is_modifier), index - 1
    return index


def _completes(sentence: Sentence, before: Phrase, phrase: Phrase) -> bool:
    """Whether a phrase needs the one before it: "with a diameter of 4 mm", or "pleural effusion, thickening"."""
    if "with" in phrase.links:
        return not any(sentence.has(kind, phrase.first, phrase.verb or phrase.end) for kind in (*HEADS, "site"))
    sites = {site for at, _, site in sentence.sites if before.first <= at < before.end and not before.is_particular}
    needs = (rule.sites for at, _, rule in sentence.hits["term"] if at == phrase.first and UNSTATED not in rule.sites)
    return "focal" not in phrase.kinds and any(sites & each for each in needs)


def _is_bare_verb(roles: list[str], verb: int) -> bool:
    """Whether all that it says is that its subject is there: "are seen", but not "is normal" or "is not seen"."""
    return roles[verb] == "verb" and {*roles[verb + 1 : verb + 2]} <= {"verb", "preposition"}


def _tie(sentence: Sentence, roles: list[str], listed: list[Phrase], rest: list[Phrase], clause: Phrase | None) -> str:
    """How `rest[0]` is tied to the list before it. `clause` has the verb of which it is a subject, if any."""
    phrase, last, links, following = rest[0], listed[-1], rest[0].links, rest[1].links if rest[1:] else {"."}
    at = max((at for at in range(listed[0].first, phrase.start) if roles[at] in CUES_BEFORE), default=None)
    cue = roles[at] if at is not None and _VERBS.isdisjoint(roles[at : phrase.start]) else ""  # no verb has closed it
    if ":" in links:
        return LISTED if leads_a_list(sentence, roles, listed[0].first, phrase.start) else ATTACHED
    if phrase.opening == "clause_start" or ("clause_break" in links and not phrase.is_predicate):
        return NEW
    if phrase.opening == "negation_before":
        return NEW if links & {",", "and"} else ATTACHED
    if links & {"which", "or"} or (last.is_modifier and links != {",", "and"} and not phrase.is_predicate):
        return ATTACHED if "which" in links and ("," in links or "definite" in last.kinds) else LISTED
    ends_the_cue = "with" in links and cue_end(roles, at or 0) == phrase.start  # "not associated with"
    if cue and (ends_the_cue or (links == {","} and _ends_in_or(sentence, listed[0], rest))):
        return LISTED
    if ":" in following and ":" in listed[0].links:  # "Effusion: no, emphysema: yes"
        return NEW
    if phrase.is_predicate or (phrase.opening in _HEDGES and not clause):
        return ATTACHED
    is_place = "preposition" in roles[listed[0].first : phrase.first + 1] and sentence.is_place(phrase)
    if (clause and clause.subject < phrase.first) or (is_place and "with" not in links and not (clause and last.verb)):
        return LISTED
    is_item = not (phrase.is_particular or phrase.is_placed or phrase.kinds & {*CUES_BEFORE, "normal"})
    if clause:  # "No mass and effusion were seen" has one verb for both; "no mass, and emphysema is seen" has two
        is_present_tense = sentence.words[clause.verb or 0].endswith(("is", "are", "sts", "ns"))
        is_shared = not is_present_tense or (len(listed) > 1 and links == {","})
        is_item = is_item and is_shared and cue == "negation_before" and _is_bare_verb(roles, clause.verb or 0)
    elif "with" in links:  # "no mass with cavitation", but "no pneumothorax with emphysema"
        return LISTED if cue and is_item and (cue in _HEDGES or "lesion" in last.kinds) else ATTACHED
    elif at is not None and (not cue or (len(listed) > 1 and last.links & {"and", "or"})):  # the cue's list has ended
        return NEW
    elif cue and not last.kinds & HEADS and any(at == start < end - 1 for start, end, _ in sentence.hits["normal"]):
        return NEW  # "No acute disease, emphysema"
    elif cue and len(listed) == 1 and not following & {",", "and", "or"}:  # two items, or two statements?
        is_item = is_item and not (following <= {"with"} or (links == {","} and cue != "negation_before"))
    is_subordinate = roles[0] == "clause_break" and "," in links and "," not in roles[: phrase.start]  # "Although ...,"
    return LISTED if is_item and (links != {",", "and"} or last.links == {","}) and not is_subordinate else NEW


def _ends_in_or(sentence: Sentence, opener: Phrase, rest: list[Phrase]) -> bool:
    """Whether "or" closes the list, as in "no mass, large effusion or pneumothorax". No one denies "mild" things so."""
    for phrase in rest:
        span, stops = range(phrase.first, phrase.end), _VERBS | CUES_BEFORE | {"laterality"} - opener.kinds
        is_mild = any(at in span and scale == "severity" and value < 0 for at, _, (scale, value) in sentence.grades)
        if phrase.links != {","} or is_mild or phrase.kinds & stops:
            return "or" in phrase.links
        if any(end in span[1:] and sentence.has("term", end, end + 1) for _, end, _ in sentence.hits["term"]):
            return True  # "effusion/pneumothorax"
    return False


def leads_a_list(sentence: Sentence, roles: list[str], start: int, colon: int) -> bool:
    """Whether the words before a colon govern what follows it: "no evidence of:", "the following are absent:"."""
    ignored = ("", "+", "definite", "preposition", "plain", "verb")
    cue = next((role for role in reversed(roles[start:colon]) if role not in ignored), "")
    if cue == "negation_after":
        # In "Complications: none Diagnosis: ...", the cue answers the label before it.
        is_answer = start > 0 and roles[start - 1 : start + 1] == [":", cue] and cue_end(roles, start) < colon
        return not (is_answer or sentence.has("term", start, colon) or sentence.has("site", start, colon))
    is_last = roles[colon - 1] in ("+", cue) or sentence.words[colon - 1] in ("following", "of", "for")
    return cue in CUES_BEFORE and is_last
