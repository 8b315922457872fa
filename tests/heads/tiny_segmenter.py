"""A segmenter small enough to train in a second, with nothing to download."""

import torch

from ctvlp.tasks.segmentation import CTSegmenterModel, CTSegmenterProcessor
from tests import tiny

LABELS = {3: "Emphysema", 6: "Pleural effusion"}
SIZE = {"depth": 16, "height": 24, "width": 24}
SPACING = {"depth": 12.0, "height": 12.0, "width": 12.0}


def model(method="t3d", backbone="resnet", **settings):
    encoder = tiny.model(method, backbone)
    torch.manual_seed(0)
    return CTSegmenterModel.from_encoder(encoder, **{"labels": LABELS, "decoder_width": 2} | settings)


def processor(**settings):
    defaults = {"labels": LABELS, "size": SIZE, "spacing": SPACING}
    return CTSegmenterProcessor.from_encoder(tiny.processor(), **defaults | settings)


def assignments(**more):
    """`--set` arguments for three steps of the small preset."""
    settings = {
        "model.decoder_width": 2,
        "processor.size": SIZE,
        "processor.spacing": SPACING,
        "training.max_steps": 3,
        "training.per_device_train_batch_size": 4,
        "training.save_strategy": "no",
    }
    settings.update((key.replace("__", "."), value) for key, value in more.items())
    return [part for item in settings.items() for part in ("--set", "{}={}".format(*item))]
