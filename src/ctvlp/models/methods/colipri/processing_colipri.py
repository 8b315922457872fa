from dataclasses import dataclass, field

from ctvlp.models.contrastive.truncating import TruncatingProcessor, TruncatingSettings


@dataclass
class ColipriSettings(TruncatingSettings):
    prompts: list[str] = field(default_factory=lambda: ["{} present", "No {} present"])


class ColipriProcessor(TruncatingProcessor):
    """COLIPRI's inputs. Its zero-shot prompts are worded as on its makers' card.

    Example:
        >>> processor = AutoProcessor.from_pretrained("colipri")
        >>> processor("scan.nii.gz", return_tensors="pt")["pixel_values"].shape
        torch.Size([1, 1, 192, 192, 192])
    """

    settings_class = ColipriSettings
