from dataclasses import dataclass, field

from ctvlp.models.contrastive.truncating import TruncatingProcessor, TruncatingSettings

FINDINGS = (
    *("Submucosal edema", "Renal hypodensities", "Aortic valve calcification", "Coronary calcification", "Thrombosis"),
    *("Metastatic disease", "Pancreatic atrophy", "Renal cyst", "Osteopenia", "Surgically absent gallbladder"),
    *("Atelectasis", "Abdominal aortic aneurysm", "Anasarca", "Hiatal hernia", "Lymphadenopathy", "Prostatomegaly"),
    *("Biliary ductal dilation", "Cardiomegaly", "Splenomegaly", "Hepatomegaly", "Atherosclerosis", "Ascites"),
    *("Pleural effusion", "Hepatic steatosis", "Appendicitis", "Gallstones", "Hydronephrosis", "Bowel obstruction"),
    *("Free air", "Fracture"),
)
"""The 30 findings of Merlin's zero-shot evaluation."""


@dataclass
class MerlinSettings(TruncatingSettings):
    findings: list[str] = field(default_factory=lambda: list(FINDINGS))
    prompts: list[str] = field(default_factory=lambda: ["{}", "no {}"])


class MerlinProcessor(TruncatingProcessor):
    """Merlin's inputs. Lower-casing and the spaces around punctuation are part of its converted tokenizer.

    Example:
        >>> processor = AutoProcessor.from_pretrained("merlin")
        >>> processor("scan.nii.gz", return_tensors="pt")["pixel_values"].shape
        torch.Size([1, 1, 160, 224, 224])
    """

    settings_class = MerlinSettings
