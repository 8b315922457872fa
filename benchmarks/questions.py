"""How well a reporter answers questions, with its own scan and with another patient's.

    python benchmarks/questions.py REPORTER MANIFEST [--split test] [--wordings FILE]

Presence is measured against the manifest's finding columns, and the rest against what the true reports state.
A question that the model refuses counts as a wrong answer.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score
from transformers import Pipeline, pipeline

import ctvlp
from ctvlp.evaluation.generation import other_patients

# Written after the rules that read questions. Do not fit those to these.
WORDINGS = (
    "Does the CT show {}?",
    "Are there any signs of {}?",
    "Is {} seen anywhere in the chest?",
    "Can you detect {} in this study?",
    "Was {} found?",
    "Do these images reveal {}?",
    "Is this patient suffering from {}?",
    "Could this be {}?",
    "Is there any indication of {} on the scan?",
    "Does the scan suggest {}?",
    "Would you report {}?",
    "Is {} depicted in this volume?",
    "Have you noticed {}?",
    "Is {} something you can identify here?",
    "I suspect {}. Am I correct?",
    "Is a diagnosis of {} justified?",
    "Is this a case of {}?",
    "In this patient, is {} evident?",
    "Does the imaging back up {}?",
    "Is {} likely to be present?",
)
SIDE, SIZE, SEVERITY = "Which side is the {} on?", "How large is the {}?", "How severe is the {}?"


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
    asked = {(one, name): one.format(name.lower()) for one in (*wordings, SIDE, SIZE, SEVERITY) for name in findings}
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
        print(key)
        for kind, wording in (("side", SIDE), ("severity", SEVERITY), ("size", SIZE)):
            names = [name for name in findings if asked[wording, name] in accepted]
            pairs = [
                (true, getattr(ctvlp.parse_report(text, [name]).findings[name], kind))
                for name in names
                for found, text in zip(parsed, said[asked[wording, name]], strict=True)
                if (true := getattr(found[name], kind))
            ]
            if kind == "size":
                errors = [abs(given - true) / true if given else 1 for true, given in pairs]
                result = f"median error {np.median(errors or np.nan):.0%}"
            else:
                recalls = pd.DataFrame(pairs, columns=["true", "given"]).eval("right = true == given").groupby("true")
                result = f"balanced accuracy {recalls['right'].mean().mean():.3f}"
            print(f"  {kind}: {result}, on {len(pairs)} cases of {', '.join(names)}")


def is_accepted(ask: Pipeline, question: str) -> bool:
    try:
        ask([], question=question)
    except ctvlp.InputError:
        return False
    return True


if __name__ == "__main__":
    main()
