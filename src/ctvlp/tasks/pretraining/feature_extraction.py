from collections.abc import Mapping, Sequence
from typing import Any

from ctvlp.errors import InputError
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.volumes import Resampled


class CTFeatureExtractionPipeline(ScanPipeline):
    """A unit vector for each scan or ``{"text": ...}``: a list of floats, or a tensor with `return_tensors=True`.

    Example:
        ```python
        embed = pipeline("ct-feature-extraction", model="ctvlp-demo/model")
        scan, text = embed(["scan.nii.gz", {"text": "No emphysema."}], return_tensors=True)  # each (dim,)
        ```
    """

    options = ("return_tensors",)

    def resolve_options(self, options: dict[str, Any], force: bool) -> dict[str, Any]:
        self.model.config.require_shared_space("embed")
        return options

    def preprocess(self, item: Any, **reading: Any) -> Resampled | str:
        if not isinstance(item, Mapping) or "text" not in item or "volume" in item:
            return super().preprocess(item, **reading)
        if not isinstance(item["text"], str):
            raise InputError("`text` must be one string", 'For several, pass a list of {"text": ...}.')
        return item["text"]

    def _forward(self, items: Sequence[Resampled | str], return_tensors: bool = False) -> list[Any]:
        texts = [item for item in items if isinstance(item, str)]
        scans = [item for item in items if not isinstance(item, str)]
        of_texts = iter(self.embedder.texts(texts) if texts else ())
        of_scans = iter(self.embedder.scans(scans) if scans else ())
        vectors = [next(of_texts if isinstance(item, str) else of_scans) for item in items]
        return vectors if return_tensors else [vector.tolist() for vector in vectors]
