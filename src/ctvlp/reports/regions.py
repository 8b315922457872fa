"""Which parts of the body a report covers."""

from collections import Counter
from collections.abc import Iterable

from ctvlp.reports.clauses import Sentence, longest

_MANY_WORDS = 16  # more than the edge of a scan is given


def covered_regions(exam: Sentence, sentences: Iterable[Sentence]) -> tuple[str, ...] | None:
    """The regions that were scanned, or None if the report names too little to tell.

    A chest CT shows the top of the liver, and an abdominal one the lung bases. So words at a region's `edge` count only
    for the region that has most; another needs words from its `core`, or to be named as the exam.
    """
    named = {region for _, _, (region, is_core) in longest(exam.hits["region"]) if is_core}
    counts: Counter[str] = Counter()
    core: dict[str, set[str]] = {}
    headed: set[str] = set()
    for sentence in sentences:
        for start, _, (region, is_core) in longest(sentence.hits.get("region", [])):
            counts[region] += 1
            if is_core:
                core.setdefault(region, set()).add(sentence.words[start][:5])
                if start < sentence.label_end:
                    headed.add(region)
    most = max(counts.values(), default=0)
    if not named and not core and most < 2 and "chest" not in counts:
        return None
    for region, count in counts.items():
        words = len(core.get(region, ()))
        is_in_proportion = count * (1 + words) >= most and (words >= 2 or region in headed)
        if count == most or words >= 3 or is_in_proportion or (words and count >= _MANY_WORDS):
            named.add(region)
    return tuple(sorted(named))
