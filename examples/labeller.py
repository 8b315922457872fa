"""A labeller from outside the package: German keywords, denied by a "kein" or an "ohne" earlier in their sentence.

Once this file is imported, `--with german`, `--set processor.labeller=german` and `--labeller german` find it. Running
it does that: `python examples/labeller.py label manifest.csv --out labelled.csv --with german`.
"""

import re
from collections.abc import Sequence

from ctvlp.labellers import Assertion, Labeller, register_labeller

WORDS = {"Emphysema": "emphysem", "Lung nodule": "rundherd", "Pleural effusion": "erguss"}


class GermanLabeller(Labeller):
    default_findings = tuple(WORDS)
    takes_any_finding = False

    def label(self, texts: Sequence[str], findings: Sequence[str]) -> list[list[Assertion]]:
        return [[assertion(text.lower(), WORDS.get(name)) for name in findings] for text in texts]


def assertion(text: str, word: str | None) -> Assertion:
    if word is None:
        return Assertion.UNREAD
    leads = [sentence.partition(word)[0] for sentence in text.split(".") if word in sentence]
    if not leads:
        return Assertion.UNMENTIONED
    return Assertion.ABSENT if all(re.search(r"\b(kein\w*|ohne)\b", lead) for lead in leads) else Assertion.PRESENT


register_labeller("german", GermanLabeller)

if __name__ == "__main__":
    from ctvlp_cli.main import main

    main()
