"""COLIPRI, as the `colipri` package 0.1.3 runs it."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import BertTokenizer, PreTrainedTokenizerBase

from ctvlp.conversion.release import Release, Rule, Weights, bert_settings
from ctvlp.hub.terms import Source
from ctvlp.models.methods.colipri import ColipriConfig, ColipriModel, ColipriProcessor

_REPO = "microsoft/colipri"
_NOTICE = f"""\
COLIPRI is the work of Microsoft Health Futures (Wald and others), released at [{_REPO}](https://huggingface.co/{_REPO})
under the MIT licence. Its makers share it **for research only, and not for clinical practice**. They trained it on
chest CT from Turkey and the USA, and warn that it may be biased towards those populations."""


def primus_settings(weights: Weights, tower: str) -> dict[str, Any]:
    """The config fields of the Primus whose tensors' names start with `tower`."""
    width, _, *patch = weights.shape(f"{tower}.down_projection.proj.weight", 5)
    return {
        "patch_size": patch[::-1],
        "hidden_size": width,
        "intermediate_size": weights.shape(f"{tower}.eva.blocks.0.mlp.fc1_g.weight", 2)[0],
        "num_hidden_layers": weights.count(tower + ".eva.blocks.{}.mlp.fc1_g.weight"),
        # The tower itself maps 0…1 to the makers' −1…1, so it is right under any method's processor too.
        "input_mean": 0.5,
        "input_std": 0.5,
    }


def primus_rules(tower: str) -> list[Rule]:
    patches = f"{tower}.down_projection.proj"
    ours, theirs = r"vision_model\.blocks\.(\d+)\.", tower + r".eva.blocks.\1."
    return [
        # Their kernel runs to the right, the front and the head; `pixel_values` to the head, the back and the left.
        Rule(r"vision_model\.patches\.weight", f"{patches}.weight", lambda kernel: kernel.transpose(2, 4).flip(3, 4)),
        Rule(r"vision_model\.patches\.bias", f"{patches}.bias"),
        Rule(ours + r"scale(\d)", theirs + r"gamma_\2"),
        Rule(ours + r"mlp\.gate\.(.+)", theirs + r"mlp.fc1_g.\2"),
        Rule(ours + r"mlp\.up\.(.+)", theirs + r"mlp.fc1_x.\2"),
        Rule(ours + r"mlp\.down\.(.+)", theirs + r"mlp.fc2.\2"),
        Rule(r"vision_model\.(.+)", tower + r".eva.\1"),
    ]


def pool_rules(ours: str, theirs: str) -> list[Rule]:
    return [
        Rule(rf"{ours}\.{part}\.(.+)", rf"{theirs}.attn.in_proj_\1", partial(_third, index))
        for index, part in enumerate(("query", "key", "value"))
    ]


def _config(weights: Weights, text: dict[str, Any]) -> ColipriConfig:
    vision = primus_settings(weights, "image_encoder.backbone")
    temperature = weights.take("softmax_temperature")
    if temperature.numel() != 1 or temperature <= 0:
        raise weights.misfit("its softmax_temperature is not one number above 0")
    return ColipriConfig(
        vision_config=vision,
        text_config={"model_type": "bert", **bert_settings(weights, "text_encoder.backbone.", text)},
        projection_dim=weights.shape("image_encoder.projector.weight", 5)[0],
        temperature=float(temperature),
    )


def _third(index: int, stacked: Tensor) -> Tensor:
    """`nn.MultiheadAttention` stacks its query, key and value maps."""
    return stacked.unflatten(0, (3, -1))[index].clone()


def _tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """CXR-BERT's own tokenizer class is remote code that adds nothing to BERT's."""
    return BertTokenizer.from_pretrained(folder, trust_remote_code=False)


_RULES = [
    *primus_rules("image_encoder.backbone"),
    Rule(r"patch_projection\.weight", "image_encoder.projector.weight", lambda kernel: kernel.flatten(1)),
    Rule(r"patch_projection\.bias", "image_encoder.projector.bias"),
    *pool_rules("vision_pool", "image_encoder.pooler"),
    *pool_rules("text_pool", "text_encoder.pooler"),
    Rule(r"visual_projection\.(.+)", r"image_encoder.pooler.attn.out_proj.\1"),
    Rule(r"text_projection\.(.+)", r"text_encoder.pooler.attn.out_proj.\1"),
    Rule(r"text_model\.(.+)", r"text_encoder.backbone.\1"),
]

COLIPRI = Release(
    model=ColipriModel,
    processor=ColipriProcessor,
    repo_id=_REPO,
    filename="model.safetensors",
    tokenizer_id="microsoft/BiomedVLP-CXR-BERT-specialized",
    tokenizer_revision="5157bdba1437a3aed316dacb1a5b68edf96b9902",
    tokenizer_size=30522,
    tokenizer_words=("atelectasis", "cardiomegaly"),  # BERT's vocabulary has the same size, and splits these
    config=_config,
    rules=_RULES,
    unused=[
        r"image_encoder\.backbone\.mask_token",
        r"text_encoder\.backbone\.(pooler\.dense\.(weight|bias)|embeddings\.position_ids)",
    ],
    load_tokenizer=_tokenizer,
    volume_settings={
        "size": {"depth": 192, "height": 192, "width": 192},
        "spacing": {"depth": 2.0, "height": 2.0, "width": 2.0},
        "axes": "scan",
        "alignment": "inside",
        "odd_voxel": "LPI",
        "antialias": False,
        "clip": "after",
        "pad_value": "minimum",
        "rounding": "truncate",
    },
    max_text_length=lambda _: 512,
    sources=[
        Source("released model", "COLIPRI, by Microsoft", "mit", _REPO),
        Source("limit of use", "COLIPRI's model card", "research only, not for clinical practice"),
    ],
    notice=_NOTICE,
)
