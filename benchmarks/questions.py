"""How well a reporter answers questions, with its own scan and with another patient's.

    python benchmarks/questions.py REPORTER MANIFEST [--split test] [--wordings FILE]

Presence is measured against the manifest's finding columns, and side and size against what the true reports state.
A question that the model refuses counts as a wrong answer.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score
from transformers import Pipeline, pipeline

import ctvlp
from ctvlp.evaluation.generation import other_patients

WORDINGS = (
    "Does this scan demonstrate {}?",
    "Can you spot any {} here?",
    "Would you say that the patient has {}?",
    "Is {} apparent on these images?",
    "Any sign of {}?",
    "Are there features consistent with {}?",
    "Please check whether the chest shows {}.",
    "{}: yes or no?",
    "Has {} been picked up on this CT?",
    "Should I be worried about {} in this case?",
)
SIDE, SIZE = "Which side is the {} on?", "How large is the {}?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reporter")
    parser.add_argument("manifest")
    parser.add_argument("--split", default="test")
    parser.add_argument("--wordings", type=Path, help="a file of other wordings, one a line, with {} for the finding")
    args = parser.parse_args()
    wordings = args.wordings.read_text().strip().splitlines() if args.wordings else WORDINGS
    ask, rows = pipeline("ct-report-generation", args.reporter), ctvlp.load_studies(args.manifest)[args.split]
    findings = [name for name in ask.model.config.findings if name in rows.column_names]
    asked = {(wording, name): wording.format(name.lower()) for wording in (*wordings, SIDE, SIZE) for name in findings}
    accepted = [question for question in asked.values() if is_accepted(ask, question)]
    results = ask(rows, question=accepted, batch_size=16)
    own = pd.DataFrame([[answer["generated_text"] for answer in result] for result in results], columns=accepted)
    own = own.reindex(columns=list(asked.values()), fill_value="")
    other = own.iloc[other_patients(pd.Series(rows["patient"][:]), 0)].reset_index(drop=True)

    def presence(answers: pd.DataFrame, wording: str, name: str) -> float:
        truth, said = np.array(rows[name][:]), answers[asked[wording, name]]
        yes = np.where(said.str.match(r"(Yes|No)\b"), said.str.startswith("Yes"), 1 - truth).astype(int)
        return balanced_accuracy_score(truth[truth >= 0], yes[truth >= 0])

    systems = {"own scan": own, "another's": other}
    table = pd.DataFrame(
        {
            key: [np.mean([presence(said, w, name) for name in findings]) for w in wordings]
            for key, said in systems.items()
        },
        index=list(wordings),
    )
    table.loc["mean"] = table.mean()
    print("Presence: balanced accuracy, as a mean over findings", table.round(3).to_string(), sep="\n")

    parsed = [ctvlp.parse_report(report, findings).findings for report in rows["report"][:]]
    for key, said in systems.items():
        sides, errors = [], []
        for name in findings:
            for found, side, size in zip(parsed, said[asked[SIDE, name]], said[asked[SIZE, name]], strict=True):
                if side and found[name].side:
                    sides.append(ctvlp.parse_report(side, [name]).findings[name].side == found[name].side)
                if size and (true := found[name].size):
                    number = re.search(r"([\d.]+) mm", size)
                    errors.append(abs((float(number[1]) if number else 0) - true) / true)
        print(f"{key}: side right in {sum(sides)} of {len(sides)}; ", end="")
        print(f"median error of {len(errors)} sizes {np.median(errors or np.nan):.0%}")
    for kind, wording in (("side", SIDE), ("size", SIZE)):
        print(f"Answers on {kind}:", ", ".join(name for name in findings if asked[wording, name] in accepted))


def is_accepted(ask: Pipeline, question: str) -> bool:
    try:
        ask([], question=question)
    except ctvlp.InputError:
        return False
    return True


if __name__ == "__main__":
    main()
