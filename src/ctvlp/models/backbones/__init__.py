"""The towers that every method can use: a 3D ResNet, a 3D ViT, and any Hugging Face text encoder."""

from ctvlp.errors import ModelError
from ctvlp.models.backbones.base import VisionBackbone, VisionFeatures
from ctvlp.models.backbones.resnet import ResNet3D, ResNet3DConfig
from ctvlp.models.backbones.vit import ViT3D, ViT3DConfig

_BACKBONES: dict[str, type[VisionBackbone]] = {ResNet3DConfig.model_type: ResNet3D, ViT3DConfig.model_type: ViT3D}


def backbone_class(model_type: str) -> type[VisionBackbone]:
    if model_type not in _BACKBONES:
        remedy = f"Use {' or '.join(_BACKBONES)}."
        raise ModelError(f"{model_type!r} is no vision tower", remedy, source="model.vision_config.model_type")
    return _BACKBONES[model_type]


__all__ = ["ResNet3DConfig", "ViT3DConfig", "VisionFeatures", "backbone_class"]
