"""A classifier small enough to train in a second."""

from ctvlp.tasks.classification import CTClassifierModel, CTClassifierProcessor
from tests import tiny


def model(method="t3d", backbone="resnet", **settings):
    return CTClassifierModel.from_encoder(tiny.model(method, backbone), processor=tiny.processor(method), **settings)


def processor(**settings):
    return CTClassifierProcessor.from_encoder(tiny.processor(), **settings)


def assignments(**more):
    """`--set` arguments for three steps of any classifier recipe."""
    settings = {"training__max_steps": 3, "training__per_device_train_batch_size": 4, "training__save_strategy": "no"}
    return [part for key, value in (settings | more).items() for part in ("--set", f"{key.replace('__', '.')}={value}")]
