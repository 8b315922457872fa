"""How good trained models are: at labels that training never named, at questions, at pointing, and with few labels.

python -m benchmarks.quality CASE ...
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml
from datasets import Dataset
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn import functional as F
from transformers import Pipeline, pipeline

import ctvlp
from benchmarks.timing import run_case, timed
from ctvlp.core.progress import Progress
from ctvlp.data import finding_names, scan_of
from ctvlp.demo.cohort import make_phantom, write_cohort
from ctvlp.evaluation import HELD_OUT_PROMPTS, retrieval_metrics
from ctvlp.evaluation.generation import other_patients
from ctvlp.evaluation.localisation import localisation_table
from ctvlp.evaluation.metrics.functional import auroc
from ctvlp.inference import Embedder, ZeroShotScorer, load_model, load_processor
from ctvlp.inference.engine import map_scans
from ctvlp.inference.explain.heat_maps import Explainer, LogOdds
from ctvlp.inference.zero_shot import Prompts
from ctvlp.reports.words import name_key
from ctvlp.tasks.classification.pipeline import Classifier
from ctvlp.training import load_recipe, train
from ctvlp.training.job import job_for
from ctvlp.training.run import recipe_for

WORDINGS = yaml.safe_load(Path(__file__).with_name("open_vocabulary.yaml").read_text())
SIDED = ("Pleural effusion", "Consolidation")  # the others are nearly always on both sides
Figures = dict[str, float]
# Written after the rules that read questions. Do not fit those to these.
QUESTIONS = (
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
ARMS = {
    "probe": ("classifier-probe", []),
    "lora": ("classifier-lora", []),
    "fine-tuned": ("classifier", []),
    # Random weights need the learning rate of pretraining, and they train for twice as long.
    "scratch": ("classifier", ["model.from_scratch=true", "training.learning_rate=1e-3"]),
    "histogram": ("classifier", []),
}
CENTRE = {"size": {"depth": 6, "height": 16, "width": 16}, "spacing": {"depth": 1.0, "height": 0.5, "width": 0.5}}
BINS = np.linspace(-1000, 1000, 11)
RESAMPLES = 200


class Trial:
    """One model on one split."""

    def __init__(self, model: Path, rows: Dataset, training_reports: Sequence[str]) -> None:
        self.embedder = Embedder(load_model(model), load_processor(model))
        self.scorer, self.rows, self.scans = ZeroShotScorer(self.embedder), rows, self.embedder.rows(rows)
        mined = (wording for concept in self.embedder.processor.concepts for wording in concept.wordings)
        self.seen = " | ".join(map(name_key, [*training_reports, *mined]))

    def score(self, label: str, prompts: Sequence[str] | None = None) -> np.ndarray:
        return self.scorer.logits(self.scans, [label], prompts)[:, 0].numpy()

    def labels(self, title: str, truth: Mapping[str, np.ndarray], others: Mapping[str, list[str]]) -> Figures:
        """By their names; in the prompts that training never uses; and in other words, which it never read."""
        new = {(name, other) for name in others for other in others[name] if name_key(other) not in self.seen}
        met = {(name, other) for name in others for other in others[name]} - new
        groups = {
            title: [auroc(own, self.score(name)) for name, own in truth.items()],
            f"{title}, in held-out prompts": [
                auroc(own, self.score(name, pair)) for name, own in truth.items() for pair in HELD_OUT_PROMPTS
            ],
            f"{title}, in {len(new)} other words": [auroc(truth[name], self.score(other)) for name, other in new],
            **{f"{other!r}, which was mined": [auroc(truth[name], self.score(other))] for name, other in sorted(met)},
        }
        return {name: float(np.mean(each)) for name, each in groups.items() if each}

    def between(self, first: str, second: str, finding: str, truth: Sequence[int]) -> float:
        """Whether the two labels' scores tell two kinds of one finding apart."""
        return auroc(
            np.array(truth), self.score(f"{first} {finding.lower()}") - self.score(f"{second} {finding.lower()}")
        )

    def recall(self) -> Figures:
        texts = self.embedder.texts(self.rows["report"][:]).numpy()
        return {"Report → scan R@10": retrieval_metrics(self.scans.numpy(), texts)["text_to_volume"]["recall_at_10"]}


def truth_of(rows: Dataset) -> dict[str, np.ndarray]:
    return {name: np.array(rows[name][:]) for name in finding_names(rows)}


def on_lidc(trial: Trial, manifest: Path, split: str) -> Figures:
    concepts = ctvlp.load_studies(manifest.with_name("concepts.csv"))[split]
    if concepts["volume"][:] != trial.rows["volume"][:]:
        raise SystemExit("concepts.csv and manifest.csv must list the same scans, in the same order.")
    four, six = truth_of(trial.rows), truth_of(concepts)
    return trial.labels("Four findings", four, {}) | trial.labels("Six concepts", six, WORDINGS["lidc"])


def on_phantoms(trial: Trial, manifest: Path, split: str) -> Figures:
    figures, table = trial.labels("Eight findings", truth_of(trial.rows), WORDINGS["phantoms"]), pd.read_csv(manifest)
    table = table[table["split"] == split]
    lesions = [make_phantom(np.random.default_rng([0, number])).lesions for number in table.index]
    sides, sizes = {}, []
    for name in SIDED:
        truth = [{"left": 1, "right": 0}.get(own[name].side, -1) if name in own else -1 for own in lesions]
        sides[f"Side of {name.lower()}"] = trial.between("Left", "Right", name, truth)
    for name in WORDINGS["phantoms"]:
        truth = [{3: 1, 1: 0}.get(own[name].grade, -1) if name in own else -1 for own in lesions]
        sizes.append(trial.between("Large", "Small", name, truth))
    return figures | {"Side": float(np.mean(list(sides.values()))), **sides, "Size": float(np.mean(sizes))}


def open_vocabulary(
    lidc: Path,
    out: Path,
    cohorts: Sequence[str] = ("lidc", "phantoms"),
    seeds: Sequence[int] = (0, 1, 2),
    split: str = "test",
    settings: Sequence[str] = (),
) -> None:
    """Zero-shot on what training never named: LIDC's ten labels, and the phantoms' sides, sizes and synonyms.

    It trains T3D in the `nodules` and `small` presets, once for each seed, and resumes if stopped. Choose settings with
    `--split validation --settings NAME=VALUE`, and a new folder for each. Other wordings are in open_vocabulary.yaml.
    """
    trials: dict[str, tuple[Path, str, Callable[[Trial, Path, str], Figures]]] = {
        "lidc": (lidc / "manifest.csv", "nodules", on_lidc),
        "phantoms": (out / "phantoms" / "manifest.csv", "small", on_phantoms),
    }
    for cohort in cohorts:
        manifest, preset, measure = trials[cohort]
        if cohort == "phantoms" and not manifest.exists():
            write_cohort(manifest.parent, 800)
        studies, figures = ctvlp.load_studies(manifest), {}
        for seed in seeds:
            if not ((model := out / f"{cohort}-{seed}") / "config.json").exists():
                with contextlib.redirect_stdout(sys.stderr):
                    train(load_recipe("t3d", preset, [f"training.seed={seed}", *settings]), [manifest], model)
            trial = Trial(model, studies[split], studies["train"]["report"][:])
            figures[f"seed {seed}"] = measure(trial, manifest, split) | trial.recall()
        table = pd.DataFrame(figures)
        print(f"\n{cohort}, {split} split. The reports are templated or generated.")
        print(table.assign(mean=table.mean(axis=1), sd=table.std(axis=1)).round(3).to_string(), flush=True)


def is_accepted(ask: Pipeline, question: str) -> bool:
    try:
        ask([], question=question)
    except ctvlp.InputError:
        return False
    return True


def questions(reporter: str, manifest: str, split: str = "test") -> None:
    """How well a reporter answers questions, with its own scan and with another patient's. A refusal counts as wrong.

    Presence is measured against the manifest's finding columns, and the rest against what the true reports state.
    """
    ask, rows = pipeline("ct-report-generation", reporter), ctvlp.load_studies(manifest)[split]
    findings = [name for name in ask.model.config.findings if name in rows.column_names]
    asked = {(one, name): one.format(name.lower()) for one in (*QUESTIONS, SIDE, SIZE, SEVERITY) for name in findings}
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
            key: [np.mean([presence(said, w, name) for name in findings]) for w in QUESTIONS]
            for key, said in systems.items()
        },
        index=list(QUESTIONS),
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


class WrongLabel(Explainer):
    """A control: the map of the model's next finding. Its hits come from lesions that merely stand out."""

    def log_odds(self, label: str, prompts: Prompts | None = None) -> LogOdds:
        findings = self.processor.settings.findings
        return super().log_odds(findings[(findings.index(label) + 1) % len(findings)], prompts)


class FromAir(Explainer):
    def baseline(self, pixels: Tensor, spacing: np.ndarray) -> Tensor:
        return self.processor.feature_extractor.scale(torch.full_like(pixels, -1000))


class Gradient(Explainer):
    def attribute(self, log_odds: LogOdds, pixels: Tensor, spacing: np.ndarray, progress: Progress) -> Tensor:
        with torch.enable_grad():
            inputs = pixels.clone().requires_grad_()
            return torch.autograd.grad(log_odds(inputs[None, None]), inputs)[0].abs()


class GradCAM(Explainer):
    stage = "layer4"

    def attribute(self, log_odds: LogOdds, pixels: Tensor, spacing: np.ndarray, progress: Progress) -> Tensor:
        maps = []
        block = getattr(self.model.vision_model.network, self.stage)[-1]
        with block.register_forward_hook(lambda _block, _inputs, output: maps.append(output)), torch.enable_grad():
            (gradient,) = torch.autograd.grad(log_odds(pixels.clone().requires_grad_()[None, None]), maps)
        weighted = (maps[0] * gradient.mean((2, 3, 4), keepdim=True)).sum(1, keepdim=True)
        return F.interpolate(weighted, pixels.shape, mode="trilinear")[0, 0]


class EarlyGradCAM(GradCAM):
    stage = "layer1"


class Occlusion(Explainer):
    """The fall in the log-odds as each of 4 × 5 × 5 boxes is blurred out."""

    def attribute(self, log_odds: LogOdds, pixels: Tensor, spacing: np.ndarray, progress: Progress) -> Tensor:
        boxes, blur = (4, 5, 5), self.baseline(pixels, spacing)
        edges = [np.linspace(0, side, count + 1).astype(int) for side, count in zip(pixels.shape, boxes, strict=True)]
        hidden = pixels.repeat(np.prod(boxes), 1, 1, 1)
        for copy, place in zip(hidden, product(*map(range, boxes)), strict=True):
            box = tuple(slice(*edge[at : at + 2]) for edge, at in zip(edges, place, strict=True))
            copy[box] = blur[box]
        falls = log_odds(pixels[None, None]) - torch.cat([log_odds(some[:, None]) for some in hidden.split(10)])
        return F.interpolate(falls.view(1, 1, *boxes), pixels.shape, mode="trilinear")[0, 0]


WAYS = {
    "ctvlp": Explainer,
    "wrong-label": WrongLabel,
    "air": FromAir,
    "gradient": Gradient,
    "grad-cam": GradCAM,
    "early-grad-cam": EarlyGradCAM,
    "occlusion": Occlusion,
}


def summary(cases: pd.DataFrame) -> dict[str, object]:
    """The interval is Wilson's, over lesions."""
    low, high = binomtest(int(cases["hit"].sum()), len(cases)).proportion_ci(method="wilson")
    means = cases[["hit", "chance", "centre"]].mean()
    return {"lesions": len(cases), **means, "95%": f"{low:.2f}-{high:.2f}", "median mm": cases["distance_mm"].median()}


def localisation(manifest: str, models: Sequence[str], split: str = "test", ways: Sequence[str] = ("ctvlp",)) -> None:
    """How often the peak of `ctvlp explain` falls on the lesion, beside chance and always pointing at the centre.

    The other `WAYS` are for comparison, on validation data. The two Grad-CAMs need a ResNet.
    """
    rows = ctvlp.load_studies(manifest)[split]
    for model, way in product(models, ways):
        table, seconds = timed(localisation_table, WAYS[way].from_pretrained(model), rows)
        print(f"\n{model}, {way}: {seconds / len(table):.2f} CPU seconds a lesion")
        groups = {name: summary(cases) for name, cases in [("all", table), *table.groupby("finding")]}
        print(pd.DataFrame.from_dict(groups, "index").round(2).to_string())


def histograms(rows: Dataset) -> np.ndarray:
    grid = ctvlp.CTVolumeProcessor(**CENTRE)
    centres = [np.clip(np.asarray(grid.resample(scan_of(row)).voxels), BINS[0], BINS[-1]) for row in rows]
    shares = [np.histogram(centre, BINS)[0] / centre.size for centre in centres]
    return np.column_stack([np.array(rows["diameter_mm"][:], float), shares])


def histogram_scores(training: Dataset, rows: Dataset) -> np.ndarray:
    """A finding with one class in training gets a constant score."""
    seen, unseen, columns = histograms(training), histograms(rows), []
    for name in finding_names(rows):
        truth = np.array(training[name][:])
        if len(set(truth[truth >= 0])) < 2:
            columns.append(np.zeros(len(rows)))
        else:
            model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            columns.append(model.fit(seen[truth >= 0], truth[truth >= 0]).decision_function(unseen))
    return np.column_stack(columns)


def arm_scores(arm: str, model: str, manifest: str, settings: Sequence[str], rows: Dataset) -> np.ndarray:
    name, own = ARMS[arm]
    recipe = recipe_for(name, None, [*own, *settings, "training.save_strategy=no"], model)
    if arm == "histogram":
        training = job_for(recipe, model).studies([manifest], recipe.training["seed"])["train"]
        return histogram_scores(training, rows)
    if arm == "scratch":
        recipe.training["max_steps" if recipe.training.get("max_steps", 0) > 0 else "num_train_epochs"] *= 2
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "model"
        train(recipe, [manifest], out, start=model)
        classifier = Classifier(load_model(out), load_processor(out))
        scores = torch.stack(map_scans(classifier.scores, rows, classifier.model, classifier.processor))
    return scores[:, [classifier.labels.index(name) for name in finding_names(rows)]].numpy()


def measure(scores: np.ndarray, rows: Dataset) -> dict[str, object]:
    truth = {name: np.array(rows[name][:]) for name in finding_names(rows)}

    def aurocs(weights: np.ndarray) -> dict[str, float]:
        found = {}
        for (name, own), column in zip(truth.items(), scores.T, strict=True):
            used = (own >= 0) & (weights > 0)
            if len(set(own[used])) == 2:
                found[name] = round(roc_auc_score(own[used], column[used], sample_weight=weights[used]), 4)
        return found

    patients, owner = np.unique(rows["patient"][:], return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(patients), np.full(len(patients), 1 / len(patients)), RESAMPLES)
    resampled = [np.mean(list(aurocs(draw[owner]).values())) for draw in draws]
    each = aurocs(np.ones(len(rows)))
    interval = np.quantile(resampled, [0.025, 0.975]).round(3).tolist()
    return {"auroc": round(np.mean(list(each.values())), 3), "interval": interval, "findings": each}


def label_efficiency(
    manifest: str,
    model: str,
    split: str = "test",
    fractions: Sequence[float] = (0.1, 1.0),
    seeds: Sequence[int] = (42,),
    arms: Sequence[str] = tuple(ARMS),
    settings: Sequence[str] = (),
) -> None:
    """Macro AUROC by the share of labels: each way to train a classifier, beside the same network from scratch.

    At one fraction and seed, every arm learns from the same patients. A manifest with `diameter_mm`, as LIDC's crops
    have, also gets the histogram baseline: logistic regression on the diameter and the HU of the central 8 × 8 × 6 mm.
    """
    rows = ctvlp.load_studies(manifest)[split]
    embedder = Embedder(load_model(model), load_processor(model))
    zero_shot = ZeroShotScorer(embedder).logits(embedder.rows(rows), finding_names(rows)).numpy()
    print(json.dumps({"arm": "zero-shot", **measure(zero_shot, rows)}), flush=True)
    arms = [arm for arm in arms if arm != "histogram" or "diameter_mm" in rows.column_names]
    for fraction, seed, arm in product(fractions, seeds, arms):
        own = ["model.exclusive=false", f"data.fraction={fraction}", f"training.seed={seed}", *settings]
        scores, seconds = timed(arm_scores, arm, model, manifest, own, rows)
        run = {"arm": arm, "fraction": fraction, "seed": seed, "cpu_seconds": round(seconds)}
        print(json.dumps(run | measure(scores, rows)), flush=True)


if __name__ == "__main__":
    run_case(__doc__, open_vocabulary, questions, localisation, label_efficiency)
