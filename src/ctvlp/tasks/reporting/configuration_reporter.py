"""The reporter's settings."""

from dataclasses import field
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from ctvlp.models.head import HeadConfig
from ctvlp.models.keywords import text_config_from
from ctvlp.models.pretrained import is_repo_id

DEFAULT_TOKEN_GRID = (4, 8, 8)
MIN_SKILL = 0.3
"""`skill` is 0 at chance and 1 if always right. For presence, 0.3 is an AUROC of 0.65."""


class CTReporterConfig(HeadConfig):
    """A causal language model that reads a scan's tokens.

    Args:
        text_config: the language model's config, or a dict of it with its `model_type`.
        token_grid: the (depth, height, width) that the feature map is pooled to. Each cell is one token.
        embedding_token: add one token for the method's embedding of the whole scan.
        embedding_offset: also add that embedding to every word's, so that a small language model sees the scan
            before it has learned where to attend.
        lora_rank: the rank of LoRA on each linear layer of the language model. With 0 all its weights train.
        lora_alpha: LoRA's update is scaled by `lora_alpha / lora_rank`.
        lora_dropout: the dropout on LoRA's input.
        embedding_stage: the stage, 1 or 2, from which the word embeddings train. With None they never do.
        projector_share: the share of `ctvlp train`'s steps that make up stage 1.
        freeze_language_model: train the projector alone, which is stage 1 under a plain `Trainer`.
        limit_vocabulary: write only tokens that many training reports share, through a small output layer that trains.
        num_output_tokens: how many those are. `from_encoder` counts them.
        shared_tokens_only: false in reporters of earlier versions, whose tokens are those of every training report.
        adapter_only: leave the language model's base weights out of a saved folder, and fetch them on loading.
        language_model_id: the repo id that they are fetched by.
        findings_first: decide each finding with a linear layer, and give the language model that list, a token each.
        findings: those findings, as in the processor.
        threshold: the score from which a finding is present. `fit_findings` sets it.
        skill: for each finding, how well `fit_findings` learned its `presence`, `side`, `severity` and `size`,
            from 0 at chance to 1, and exactly 0 if there were too few cases to measure it. None until then.
        lists_unassessed: every draft names the findings without skill. `fit_findings` sets it. Reporters of earlier
            versions name them in a note, and change only a draft that speaks of one.
        rewrites: how many more times the pipeline may write a draft whose text contradicts its findings.
        own_scan_weight: has no effect. Stored configs and recipes hold it.

    Example:
        >>> config = CTReporterConfig(encoder_config=pretrained.config, text_config={"model_type": "qwen2"})
    """

    model_type = "ct_reporter"
    recipe: ClassVar = "reporter"
    pipeline: ClassVar = "ct-report-generation"
    sub_configs: ClassVar = {**HeadConfig.sub_configs, "text_config": AutoConfig}
    keys_to_ignore_at_inference: ClassVar = [*HeadConfig.keys_to_ignore_at_inference, "cache"]

    text_config: Any = None
    freeze_vision: bool = True
    token_grid: list[int] = field(default_factory=lambda: list(DEFAULT_TOKEN_GRID))
    embedding_token: bool = False
    embedding_offset: bool = False
    lora_rank: int = 16
    lora_alpha: float = 32.0
    lora_dropout: float = 0.0
    embedding_stage: int | None = None
    projector_share: float = 0.25
    freeze_language_model: bool = False
    limit_vocabulary: bool = False
    num_output_tokens: int | None = None
    shared_tokens_only: bool = False
    adapter_only: bool = False
    language_model_id: str | None = None
    findings_first: bool = False
    findings: list[str] = field(default_factory=list)
    threshold: float = 0.5
    skill: dict[str, dict[str, float]] | None = None
    lists_unassessed: bool = False
    rewrites: int = 8
    own_scan_weight: float = 0.0

    @property
    def presence_skill(self) -> dict[str, float]:
        """The skill on each finding that training saw both present and absent."""
        skill = self.skill or {}
        return {name: skill[name]["presence"] for name in self.findings if "presence" in skill.get(name, ())}

    @property
    def is_measured(self) -> bool:
        """Whether training had enough cases to measure the skill on any finding."""
        return any(self.presence_skill.values())

    @property
    def unassessed_findings(self) -> list[str]:
        """The findings on which the model showed no skill, if it was measured. Drafts neither state nor deny them."""
        return [name for name, skill in self.presence_skill.items() if skill < MIN_SKILL and self.is_measured]

    @property
    def scored_findings(self) -> list[str]:
        """The findings that drafts and answers give a score and a decision for."""
        return [name for name in self.presence_skill if name not in self.unassessed_findings]

    @property
    def holds_rare_words(self) -> bool:
        """Whether `output_tokens` may spell a word of one patient's report."""
        return bool(self.num_output_tokens) and not self.shared_tokens_only

    def build_sub_configs(self) -> None:
        super().build_sub_configs()
        if not isinstance(self.text_config, PreTrainedConfig):
            self.text_config = text_config_from(self.text_config, "llama")

    def check(self) -> None:
        super().check()
        self.require("token_grid", len(self.token_grid) == 3 and min(self.token_grid) > 0, "three sizes above 0")
        self.require("embedding_token", self.embedding_token or not self.embedding_offset, "true with embedding_offset")
        self.require("lora_rank", self.lora_rank >= 0, "0 or more")
        self.require("lora_alpha", self.lora_alpha > 0, "above 0")
        self.require("lora_dropout", 0 <= self.lora_dropout < 1, "0 or more, and below 1")
        self.require("embedding_stage", self.embedding_stage in (None, 1, 2), "1, 2 or null")
        self.require("projector_share", 0 <= self.projector_share <= 1, "from 0 to 1")
        self.require("from_scratch", not (self.from_scratch and self.freeze_vision), "false with model.freeze_vision")
        self.require("rewrites", self.rewrites >= 0, "0 or more")
        self.require("threshold", 0 < self.threshold < 1, "between 0 and 1")
        is_distinct = 0 < len(set(self.findings)) == len(self.findings)
        self.require("findings", is_distinct or not self.findings_first, "the processor's, with findings_first")
        name = self.language_model_id
        self.require("language_model_id", name is None or is_repo_id(name), "a repo id, since no path is ever saved")
        self.require("adapter_only", self.lora_rank > 0 or not self.adapter_only, "false without LoRA (lora_rank)")
        expected = "false while the language model is known only by its folder. Or set model.language_model_id"
        self.require("adapter_only", name is not None or not self.adapter_only, expected)
