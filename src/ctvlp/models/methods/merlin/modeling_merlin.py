from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ctvlp.models.methods.baselines import CTCLIPModel
from ctvlp.models.methods.merlin.configuration_merlin import MerlinConfig


class MerlinModel(CTCLIPModel):
    """Merlin's two encoders. Further training uses CLIP's loss, as the term `global`.

    Example:
        >>> model = AutoModel.from_pretrained("merlin")  # the folder that `ctvlp convert merlin` wrote
        >>> processor = AutoProcessor.from_pretrained("merlin")
        >>> model(**processor("scan.nii.gz", ["no ascites", "ascites"], return_tensors="pt")).logits_per_image
    """

    config_class = MerlinConfig

    def build_heads(self) -> None:
        config = self.config
        self.visual_projection = nn.Linear(self.vision_model.channels, config.projection_dim)
        self.text_projection = nn.Linear(config.text_config.hidden_size, config.projection_dim)
        hook = partial(_attend_locally, reach=config.attention_window // 2)
        self.text_model.register_forward_pre_hook(hook, with_kwargs=True)

    def get_patch_features(self, pixel_values: Tensor) -> Tensor:
        """A vector for each cell of the feature map, in the space that it shares with text. Their mean is the scan's.

        Args:
            pixel_values: The processor's (batch, 1, depth, height, width).

        Returns:
            (batch, projection_dim, depth / 16, height / 32, width / 32), along the same axes, and not normalised.

        Example:
            >>> model.get_patch_features(inputs["pixel_values"]).shape
            torch.Size([1, 512, 10, 7, 7])
        """
        cells = self.encode_image(pixel_values).feature_map.movedim(1, -1)
        if self.feature_norm:
            cells = self.feature_norm(cells.flatten(0, -2)).view_as(cells)
        return self.visual_projection(cells).movedim(-1, 1)


def _attend_locally(encoder: Any, args: Any, inputs: dict[str, Any], *, reach: int) -> tuple[Any, dict[str, Any]]:
    """Turn the (texts, tokens) mask into an additive one that also hides what lies beyond `reach`."""
    ids = args[0] if args else inputs["input_ids"]
    if ids.shape[1] <= reach + 1:
        return args, inputs
    positions = torch.arange(ids.shape[1], device=ids.device)
    distances = (positions[:, None] - positions).abs()
    mask = torch.ones_like(ids) if inputs.get("attention_mask") is None else inputs["attention_mask"]
    visible = ((distances <= reach) & mask.bool()[:, None, None]) | (distances == 0)  # padding must see something
    bias = torch.zeros_like(visible, dtype=encoder.dtype).masked_fill_(~visible, -torch.inf)
    return args, inputs | {"attention_mask": bias}
