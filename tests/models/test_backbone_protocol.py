"""What a vision tower says of itself is what it does."""

import math

import pytest
import torch

from ctvlp.errors import ModelError
from ctvlp.models.backbones import backbone_class
from ctvlp.tasks.segmentation.modeling_segmenter import Decoder

SHAPE = (16, 32, 32)
TOWERS = [
    ("ct_resnet", {"depth": 18, "width": 0.125}),
    ("ct_resnet", {"depth": 50, "width": 0.0625, "max_pool": False, "stem_stride": 1, "stem_kernel": 3}),
    ("ct_vit", {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}),
]


@pytest.mark.parametrize(("name", "settings"), TOWERS)
def test_feature_info_describes_the_stages_for_any_number_of_channels(name, settings):
    backbone = backbone_class(name)
    tower = backbone(backbone.config_class(**backbone.for_grid(SHAPE, 2) | settings)).eval()
    volumes = torch.rand(1, 2, *SHAPE)
    stages = list(tower.forward_stages(volumes))
    described = [
        (1, channels, *(math.ceil(size / step) for size, step in zip(SHAPE, stride, strict=True)))
        for channels, stride in tower.feature_info
    ]
    assert [stage.shape for stage in stages] == described
    assert Decoder(tower, 2, 3).eval()(volumes, dict(enumerate(stages))).shape == (1, 3, *SHAPE)
    assert backbone.config_class.from_dict(tower.config.to_dict()).num_channels == 2
    with pytest.raises(ModelError, match=r"shape \(batch, 2, depth"):
        tower(volumes[:, :1])


@pytest.mark.parametrize(("name", "settings"), [*TOWERS, ("ct_i3d", {"depths": [1, 1], "embedding_size": 2})])
def test_hidden_states_take_one_pass_and_give_the_same_features(name, settings):
    backbone = backbone_class(name)
    tower = backbone(backbone.config_class(**backbone.for_grid(SHAPE) | settings)).eval()
    volumes, passes = torch.rand(1, 1, *SHAPE), []
    expected = tower.forward_features(volumes)
    stem = next(module for module in tower.modules() if isinstance(module, torch.nn.Conv3d))
    stem.register_forward_hook(lambda *_: passes.append(1))
    torch.testing.assert_close(tower.forward_states(volumes).features, expected)
    assert len(passes) == 1
