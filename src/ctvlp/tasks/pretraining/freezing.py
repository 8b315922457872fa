"""Holding part of a model fixed for one run. Its config says nothing of this, so what is saved is an ordinary model."""

from torch import nn

from ctvlp.models import ContrastiveModel
from ctvlp.models.base.adapters import hold_statistics


def freeze(model: ContrastiveModel, early_layers: float, batch_norm: bool) -> None:
    """Freeze the first layers of both towers. A frozen BatchNorm also keeps its running statistics, and uses them.

    Args:
        model: Any method's model. It is changed in place.
        early_layers: The share of each tower's layers to freeze, counting those with weights from the input on.
        batch_norm: Also freeze every BatchNorm.
    """
    norms = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
    frozen: list[nn.Module] = list(norms) if batch_norm else []
    for tower in (model.vision_model, model.text_model):
        layers = [layer for layer in tower.modules() if list(layer.parameters(recurse=False))]
        frozen += layers[: round(early_layers * len(layers))]
    for layer in frozen:
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)
    for norm in set(norms).intersection(frozen):
        norm.register_forward_pre_hook(hold_statistics)
