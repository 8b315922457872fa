"""`ctvlp export`: a model's vision side as an ONNX file, checked against the model with onnxruntime."""

import json
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.errors import ModelError, OutputError, warn
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.inference.placement import load_on_device
from ctvlp.inference.task import scoring_pipeline
from ctvlp.models import ContrastiveModel
from ctvlp.models.base.modeling_base import PHANTOM_WARNING
from ctvlp.models.contrastive.layers import unit
from ctvlp.tasks.classification.calibration import calibrated_scores
from ctvlp.tasks.classification.modeling_classifier import CTClassifierModel

FORMAT_VERSION = 1
TOLERANCE = 1e-4
QUERIES_AT_ONCE = 2048


class _ExportableAttention(TorchFunctionMode):
    """The exporter needs an axis for the heads. And onnxruntime holds a whole attention matrix, which for COLIPRI
    takes 9 GB, so the queries go in chunks."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention or kwargs or any(mask is not None for mask in args[3:]):
            return function(*args, **kwargs or {})
        query, key, value = (tensor if tensor.ndim == 4 else tensor[:, None] for tensor in args[:3])
        result = torch.cat([function(some, key, value) for some in query.split(QUERIES_AT_ONCE, 2)], 2)
        return result if args[0].ndim == 4 else result[:, 0]


class VisionSide(nn.Module):
    """From `pixel_values` to unit vectors and, if there are `labels`, the scores that `ctvlp classify` gives."""

    def __init__(self, model: Any, processor: Any, labels: Sequence[str]) -> None:
        super().__init__()
        self.model, self.labels = model, labels
        if labels and isinstance(model, ContrastiveModel):
            directions = ZeroShotScorer(Embedder(model, processor)).directions(labels)
            self.directions = nn.Buffer(model.scale.item() * directions.float())

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        model, config = self.model, self.model.config
        with _ExportableAttention() if torch.compiler.is_exporting() else nullcontext():
            if isinstance(model, ContrastiveModel):
                embeds = unit(model.project_image(model.encode_image(pixel_values)))
                return (embeds, (embeds @ self.directions.T).sigmoid()) if self.labels else (embeds,)
            embeds = model.embed(pixel_values)
        scores = calibrated_scores(config, config.scale * model.classifier(embeds)).float()
        return embeds, scores[:, [config.labels.index(label) for label in self.labels]]


def export_onnx(
    model: StrPath, out: StrPath, labels: Sequence[str] | None = None, *, force: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Write an ONNX file that takes `pixel_values` (batch, channels, depth, height, width) in float32.

    Args:
        model: The folder or repo id of a zero-shot model or a classifier.
        out: The file. It is written only if onnxruntime's outputs are within 1e-4 of the model's, on random voxels.
        labels: Adds `scores` (batch, labels) beside `image_embeds`. A classifier has all of its labels by default.
        force: Take labels that the model did not learn, with the reason in the metadata's `notes`.
        overwrite: Replace `out` if it exists.

    Returns:
        The file's metadata, whose values it stores as JSON, and the largest `difference` that the check found.
    """
    if Path(out).suffix.lower() != ".onnx":
        raise OutputError("is not the name of an ONNX file", "Give a name that ends in .onnx.", source=out)
    require_free(out, overwrite=overwrite)
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise OutputError("Exporting needs onnx and onnxruntime", 'Install them with: pip install "ctvlp[onnx]"')
    pipeline = scoring_pipeline(load_on_device(model, "cpu", "float32"))
    loaded, grid = pipeline.model, pipeline.processor.feature_extractor
    if isinstance(loaded, ContrastiveModel):
        loaded.config.require_shared_space("be exported")
    elif not isinstance(loaded, CTClassifierModel):
        raise ModelError("is neither a zero-shot model nor a classifier", source=model)
    labels = pipeline.labels(labels or None) if labels or isinstance(loaded, CTClassifierModel) else []
    options = pipeline.resolve_options({"candidate_labels": labels, "decisions": True}, force) if labels else {}
    notes = list(options.get("notes", {}).values())
    if loaded.trained_on.get("only_phantoms"):
        notes.append(PHANTOM_WARNING)
    for note in notes:
        warn(note)
    metadata = {
        "format_version": FORMAT_VERSION,
        "preprocessing": grid.settings(),
        "regions": list(loaded.regions),
        "labels": labels,
        "exclusive": bool(options.get("likeliest")),
        "thresholds": {name: value for name, value in options.get("thresholds", {}).items() if name in labels},
        "notes": notes,
    }
    module, seeded = VisionSide(loaded, pipeline.processor, labels).eval(), torch.Generator().manual_seed(0)
    pixel_values = grid.scale(torch.randint(-1000, 1000, (2, 1, *grid.shape), generator=seeded))
    with atomic_path(out, overwrite=overwrite) as partial, torch.no_grad():
        _write(module, pixel_values, metadata, partial)
        difference = _difference(module, pixel_values[:1], partial)  # another batch size than was traced
        if not difference <= TOLERANCE:
            cause = f"its ONNX outputs differ from the model's by {difference:.2g}, so no file was written"
            raise ModelError(cause, "Check that its weights are finite, or run it with ctvlp.", source=model)
    return metadata | {"difference": difference}


def _write(module: VisionSide, pixel_values: Tensor, metadata: dict[str, Any], path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    with warnings.catch_warnings(action="ignore"):  # the exporter's are about torch's internals
        program = torch.onnx.export(
            module,
            (pixel_values,),
            input_names=["pixel_values"],
            output_names=["image_embeds", "scores"][: 2 if module.labels else 1],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with local paths
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    program.save(path, external_data=False)


def _difference(module: VisionSide, pixel_values: Tensor, path: Path) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = map(torch.from_numpy, session.run(None, {"pixel_values": pixel_values.numpy()}))
    return (torch.cat(list(outputs), 1) - torch.cat(module(pixel_values), 1)).abs().max().item()
