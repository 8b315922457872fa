"""The segmenter's settings."""

from dataclasses import field
from typing import Any, ClassVar

from ctvlp.data.manifest.segmentation_labels import checked_labels, placeholder
from ctvlp.models.head import HeadConfig


class CTSegmenterConfig(HeadConfig):
    """A decoder on a method's vision tower: a U-Net on a ResNet, UNETR on a ViT.

    Args:
        labels: the masks' ids with their names. Class 0 is the background, and the ids follow in rising order.
        decoder_width: the decoder's channels at full resolution. They double at each coarser level.
        dice_weight, cross_entropy_weight: of the loss's two terms.
        batch_dice: one Dice over the whole batch, which suits patches that lack a class. Otherwise one for each
            patch, so that a small lesion counts as much as a large one.

    Example:
        >>> config = CTSegmenterConfig(encoder_config=pretrained.config, labels={1: "liver", 2: "spleen"})
    """

    model_type = "ct_segmenter"
    recipe: ClassVar = "segmenter"
    pipeline: ClassVar = "ct-segmentation"

    labels: dict[Any, Any] = field(default_factory=lambda: {1: placeholder(1)})
    decoder_width: int = 16
    dice_weight: float = 1.0
    cross_entropy_weight: float = 1.0
    batch_dice: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.id2label = dict(enumerate(["background", *self.labels.values()]))
        self.label2id = {name: index for index, name in self.id2label.items()}

    def check(self) -> None:
        super().check()
        self.labels = checked_labels(self.labels)  # JSON turns the ids into text
        self.require("labels", bool(self.labels), "at least one id above 0, with its name")
        self.require("decoder_width", self.decoder_width >= 1, "1 or more")
        self.require("dice_weight", self.dice_weight + self.cross_entropy_weight > 0, "above 0 without cross-entropy")
