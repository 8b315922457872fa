import math
from dataclasses import field
from typing import Any, ClassVar

from ctvlp.models.head import HeadConfig


class CTClassifierConfig(HeadConfig):
    """A classifier's settings, beside those of `HeadConfig`, whose `freeze_vision` makes it a linear probe.

    Args:
        labels: the findings or the classes, in the order of the logits.
        exclusive: each scan has exactly one of the labels. Left at null, `ctvlp train` decides from the manifest.
        lora_rank: above 0, the vision tower is held fixed and gets LoRA adapters of this rank.
        lora_alpha: LoRA's update is scaled by `lora_alpha / lora_rank`.
        class_weights: by label, how much a finding's positives, or a class's scans, count in the loss; 1 if not named.
            `ctvlp train` also takes "balanced", and works them out from the training split.
        scale: the linear layer reads a unit vector, and the logits are its output times this.
        threshold_metric: what a threshold maximises: "youden" (sensitivity + specificity) or "f1".
        calibration: by label, the slope and offset that turn its logit into a calibrated one.
        thresholds: by finding, the calibrated score from which it counts as present.

    Example:
        >>> config = CTClassifierConfig(encoder_config=pretrained.config, labels=["Emphysema"], lora_rank=8)
    """

    model_type = "ct_classifier"
    recipe: ClassVar[str | None] = "classifier"
    pipeline: ClassVar[str] = "ct-classification"

    labels: list[str] = field(default_factory=list)
    exclusive: bool | None = None
    lora_rank: int = 0
    lora_alpha: float = 16.0
    class_weights: dict[str, float] | str | None = None
    scale: float = 1 / 0.07
    threshold_metric: str = "youden"
    calibration: dict[str, list[float]] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.labels:  # the same, in the terms of transformers' classifiers
            self.id2label = dict(enumerate(self.labels))
            self.label2id = {name: index for index, name in enumerate(self.labels)}
            self.problem_type = "single_label_classification" if self.exclusive else "multi_label_classification"

    def check(self) -> None:
        super().check()
        names = self.labels
        are_words = isinstance(names, list) and all(isinstance(name, str) and name.strip() for name in names)
        self.require("labels", are_words and len(set(names)) == len(names), "a list of different names")
        self.require("labels", not self.exclusive or len(names) != 1, "two or more classes")
        self.require("lora_rank", self.lora_rank >= 0, "0 or more")
        self.require("lora_rank", not (self.lora_rank and self.freeze_vision), "0 in a probe (model.freeze_vision)")
        self.require("lora_alpha", self.lora_alpha > 0, "above 0")
        self.require("scale", self.scale > 0, "above 0")
        self.require("threshold_metric", self.threshold_metric in ("youden", "f1"), "youden or f1")

        weights: Any = {} if self.class_weights in (None, "balanced") else self.class_weights
        self.require("class_weights", isinstance(weights, dict), "balanced, null, or a weight for each label by name")
        self.require("class_weights", all(0 < weight < math.inf for weight in weights.values()), "above 0")
        self.require("thresholds", all(0 <= value <= 1 for value in self.thresholds.values()), "0 to 1")
        is_rising = all(len(pair) == 2 and pair[0] > 0 for pair in self.calibration.values())
        self.require("calibration", is_rising, "a slope above 0 and an offset for each label")
        for name, given in {"class_weights": weights, "thresholds": self.thresholds}.items():
            self.require(name, set(given) <= set(names), f"given for labels out of {', '.join(names)}")
