"""The vision towers that every method can use, and the registry that takes more."""

from ctvlp.core.registry import Registry
from ctvlp.models.backbones.base import FeatureInfo, VisionBackbone, VisionConfig, VisionFeatures
from ctvlp.models.backbones.monai_networks import MonaiBackbone, MonaiConfig
from ctvlp.models.backbones.primus import Primus, PrimusConfig
from ctvlp.models.backbones.resnet import I3D, I3DConfig, ResNet3D, ResNet3DConfig
from ctvlp.models.backbones.vit import ViT3D, ViT3DConfig

BACKBONES: Registry[type[VisionBackbone]] = Registry("vision tower")


def register_backbone(backbone: type[VisionBackbone]) -> type[VisionBackbone]:
    """Make a vision tower known to every method, head and recipe, under its config's `model_type`.

    Args:
        backbone: A subclass of `VisionBackbone`.

    Returns:
        The same class, so that this works as a decorator.

    Example:
        >>> register_backbone(MyTower)
        >>> config = T3DConfig(vision_config={"model_type": "my_tower"})
    """
    BACKBONES.add(backbone.config_class.model_type, backbone)
    return backbone


def backbone_class(model_type: str) -> type[VisionBackbone]:
    """The tower that is registered as `model_type`."""
    return BACKBONES.find(model_type, source="model.vision_config.model_type")


for _backbone in (ResNet3D, ViT3D, Primus, I3D, MonaiBackbone):
    register_backbone(_backbone)

__all__ = [
    "BACKBONES",
    "FeatureInfo",
    "I3DConfig",
    "MonaiConfig",
    "PrimusConfig",
    "ResNet3DConfig",
    "ViT3DConfig",
    "VisionBackbone",
    "VisionConfig",
    "VisionFeatures",
    "backbone_class",
    "register_backbone",
]
