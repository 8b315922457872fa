"""The layers of burden-direction alignment."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctvlp.data.dataset.collator import stable_id
from ctvlp.models.contrastive.layers import two_layers, unit
from ctvlp.models.methods.spectrum.configuration_spectrum import SpectrumConfig

REFERENCE_MOMENTUM = 0.05


class GatedUpdate(nn.Module):
    """``z + sigmoid(gate(x)) · update(x)``."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gate = two_layers(inputs, width, width)
        self.update = two_layers(inputs, width, width)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        return z + torch.sigmoid(self.gate(x)) * self.update(x)


class PerFinding(nn.Module):
    """A vector for each finding, stored under its name, so that a checkpoint can go on with other findings."""

    def __init__(self, findings: Sequence[str], width: int, learned: bool) -> None:
        super().__init__()
        self.keys = [f"{re.sub(r'[^a-z0-9]+', '_', name.lower())}_{stable_id(name) % 16**4:04x}" for name in findings]
        for key in self.keys:
            if learned:
                self.register_parameter(key, nn.Parameter(torch.zeros(width)))
            else:
                self.register_buffer(key, torch.zeros(width))

    def forward(self, findings: Tensor) -> Tensor:
        return torch.stack([getattr(self, key) for key in self.keys]).index_select(0, findings)

    @torch.no_grad()
    def follow(self, findings: Tensor, vectors: Tensor) -> None:
        """Move each finding's vector towards the mean of its rows of `vectors`."""
        for index in findings.unique().tolist():
            mean = getattr(self, self.keys[index])
            mean.lerp_(vectors[findings == index].mean(0).to(mean.dtype), REFERENCE_MOMENTUM)


class BurdenHead(nn.Module):
    """Turns two studies' vectors into the direction from one's burden of a finding to the other's."""

    def __init__(self, config: SpectrumConfig) -> None:
        super().__init__()
        width, findings, terms = config.projection_dim, sorted(config.finding_organs), config.burden_terms
        self.aligner_kind = config.aligner
        self.findings = PerFinding(findings, width, learned=True)
        self.vision_adapter = GatedUpdate(2 * width, width)
        if config.aligner != "none":
            self.aligner = GatedUpdate(4 * width if config.aligner == "target" else width, width)
        if terms.keys() - {"endpoint"}:
            self.vision_projector = two_layers(width, width, config.burden_dim)
        self.reads_text = "delta" in terms or "direction" in terms
        if self.reads_text:
            self.text_adapter = GatedUpdate(2 * width, width)
            self.text_projector = two_layers(width, width, config.burden_dim)
            # Not in the paper: the running means of grading.py.
            self.typical_scan = PerFinding(findings, width, learned=False)
            self.typical_direction = PerFinding(findings, config.burden_dim, learned=False)
            self.typical_gap = PerFinding(findings, 1, learned=False)
        if "endpoint" in terms:
            self.endpoint = two_layers(2 * width, width, width)

    def condition(self, images: Tensor, findings: Tensor) -> Tensor:
        """u_I: image vectors as seen for a finding."""
        return self._adapt(self.vision_adapter, images, findings)

    def align(self, source: Tensor, target: Tensor) -> Tensor:
        """û: the source, with what it does not share with the target taken up."""
        if self.aligner_kind == "none":
            return source
        seen = torch.cat([source, target, target - source, source * target], -1)
        return self.aligner(source, seen if self.aligner_kind == "target" else source)

    def image_direction(self, source: Tensor, target: Tensor) -> Tensor:
        """d_I(source→target), from conditioned vectors."""
        return unit(self.vision_projector(target - self.align(source, target)))

    def text_direction(self, source: Tensor, target: Tensor, findings: Tensor) -> Tensor:
        """d_T(source→target), from text vectors."""
        source, target = (self._adapt(self.text_adapter, texts, findings) for texts in (source, target))
        return unit(self.text_projector(target - source))

    def gap(self, source: Tensor, target: Tensor, text_direction: Tensor) -> Tensor:
        """s_forward − s_reverse, from conditioned vectors."""
        return ((self.image_direction(source, target) - self.image_direction(target, source)) * text_direction).sum(-1)

    def _adapt(self, adapter: GatedUpdate, vectors: Tensor, findings: Tensor) -> Tensor:
        embeddings = self.findings(findings)
        vectors = vectors.to(embeddings.dtype)
        return adapter(vectors, torch.cat([vectors, embeddings], -1))
