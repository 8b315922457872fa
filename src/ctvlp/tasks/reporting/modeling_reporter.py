"""A scan's tokens, through a projector, into a causal language model."""

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, Cache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput, can_return_tuple

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError, warn
from ctvlp.models.backbones.text import eager_attention
from ctvlp.models.base.adapters import find_adapter
from ctvlp.models.base.modeling_base import USE_THE_COLLATOR
from ctvlp.models.contrastive.layers import adaptive_pool, two_layers
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.head import HeadModel, layout_id, pretrained_model
from ctvlp.models.initialization import standard_init
from ctvlp.models.keywords import REPO_OPTIONS, only
from ctvlp.models.pretrained import as_repo_id, find_file, load_tokenizer, zero3_disabled
from ctvlp.tasks.reporting import language
from ctvlp.tasks.reporting.configuration_reporter import CTReporterConfig
from ctvlp.tasks.reporting.findings.head import PRESENT, STATE_WORDS, Findings, FindingsHead
from ctvlp.tasks.reporting.output_tokens import harmless_tokens, harmless_words
from ctvlp.tasks.reporting.processing_reporter import DEFAULT_REPORT_TOKENS, IGNORED, CTReporterProcessor

_CONFIG_FIELDS = {item.name for item in fields(CTReporterConfig)} - {"dtype"}
_USE_THE_PROCESSOR = 'Pass all that processor(images=scans, return_tensors="pt") gives.'


class Projector(nn.Module):
    """The scan's tokens: one for each cell of the feature map, one for the embedding, and one for each finding."""

    def __init__(self, config: CTReporterConfig, channels: int, width: int) -> None:
        super().__init__()
        embedding_size, self.grid = config.encoder_config.projection_dim, config.token_grid
        self.cells = two_layers(channels, width, width)
        self.whole = two_layers(embedding_size, width, width) if config.embedding_token else None
        self.offset = nn.Linear(embedding_size, width, bias=False) if config.embedding_offset else None
        entries = len(config.findings) * len(STATE_WORDS) * config.findings_first
        self.listed = nn.Embedding(entries, width) if entries else None
        self.listed_offset = nn.Embedding(entries, width) if entries and config.embedding_offset else None

    def forward(self, feature_map: Tensor, embedding: Any, states: Any) -> tuple[Tensor, Tensor | None]:
        """The scan's tokens (batch, tokens, width), and what is added to each word (batch, 1, width), if anything.

        `embedding` (batch, projection_dim) and the findings' `states` (batch, findings) are None if they have no token.
        """
        cells = adaptive_pool(feature_map.float(), self.grid, torch.mean).flatten(2).transpose(1, 2)
        tokens, offset = self.cells(F.layer_norm(cells, cells.shape[-1:]).to(feature_map.dtype)), None
        if self.whole is not None:
            embedding = embedding[:, None]
            tokens = torch.cat([tokens, self.whole(F.layer_norm(embedding, embedding.shape[-1:]))], dim=1)
        if self.offset is not None:
            offset = self.offset(F.normalize(embedding, dim=-1))
        if self.listed is not None:
            entries = states + len(STATE_WORDS) * torch.arange(states.shape[1], device=states.device)
            if self.listed_offset is not None:
                offset = offset + self.listed_offset(entries).sum(1, keepdim=True)
            tokens = torch.cat([tokens, self.listed(entries).to(tokens.dtype)], dim=1)
        return tokens, offset

    @torch.no_grad()
    def init_findings(self, findings: list[str], embed: Callable[[str], Tensor]) -> None:
        """Start each finding's tokens from the embeddings of its name and its state, which `embed` averages."""
        assert self.listed is not None
        entries = torch.stack([embed(name.lower()) + embed(word) for name in findings for word in STATE_WORDS]) / 2
        self.listed.weight.copy_(entries)
        if self.listed_offset is not None:
            self.listed_offset.weight.normal_(std=entries.std().item() / len(findings) ** 0.5)


@dataclass
class ReporterOutput(ModelOutput):
    """With `labels` there are no `logits`, since they are computed only at the positions that have a target."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    statistics: dict[str, Tensor] | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class CTReporterModel(HeadModel, GenerationMixin):
    """Writes a scan's report with the standard `generate`.

    The scan's tokens replace the embeddings at `scan_positions`, so the tokenizer needs no new token.

    Args:
        config: A `CTReporterConfig`. `from_encoder` starts from trained weights.
        language_model: A loaded causal language model. By default it is initialised at random.

    Example:
        >>> model = CTReporterModel.from_pretrained("runs/reporter")
        >>> model.generate(**processor("scan.nii.gz", return_tensors="pt"))
    """

    config_class = CTReporterConfig
    main_input_name = "input_ids"
    input_modalities = ("image", "text")
    pools_image = True
    required_parts = ("encoder", "projector", "language_model", "output_tokens", "findings_head")

    merge_on_save = False
    """The default of `save_pretrained`'s `merge`, for `Trainer.save_model`. No run can resume from merged weights."""
    saves_checkpoint = False
    """While it is set, `save_pretrained` leaves out the weights under LoRA, whatever the config says."""
    config: CTReporterConfig
    output_tokens: Tensor | None

    def __init__(self, config: CTReporterConfig, language_model: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        count = config.num_output_tokens
        if language_model is None:
            language_model = AutoModelForCausalLM.from_config(config.text_config, trust_remote_code=False)
            if count:
                language.narrow_output(language_model, count)
        self.language_model = language_model
        self.register_buffer("output_tokens", torch.zeros(count, dtype=torch.long) if count else None)
        width, channels = self.get_input_embeddings().embedding_dim, self.encoder.vision_model.channels
        self.projector = standard_init(Projector(config, channels, width))
        sizes = len(config.findings), config.encoder_config.projection_dim, channels
        self.findings_head = FindingsHead(*sizes) if config.findings_first else None
        self._keeps_logits = "logits_to_keep" in inspect.signature(language_model.forward).parameters
        self.post_init()
        if config.lora_rank:  # after post_init, which would undo LoRA's start at zero
            language.add_lora(language_model, config.lora_rank, config.lora_alpha, config.lora_dropout)
        self._freeze()

    @classmethod
    @zero3_disabled()
    def from_encoder(
        cls,
        source: StrPath | ContrastiveModel,
        language_model: StrPath,
        output_tokens: Collection[int] | None = None,
        *,
        language_dtype: torch.dtype | str = torch.float32,
        **settings: Any,
    ) -> Self:
        """A new reporter on any method's model and a causal language model, each a repo id or a folder.

        Args:
            source: Any method's model, or its folder or repo id.
            language_model: A causal language model's folder or repo id.
            output_tokens: From the processor's `tokens_in`. It limits the vocabulary.
            language_dtype: The type of the language model's base weights; "auto" keeps them as they are stored. All
                else is float32, so train a 16-bit one under autocast (`bf16=True`).
            settings: Fields of `CTReporterConfig`. `text_config` is a dict that overrides the language model's, for
                instance to keep fewer layers.

        Returns:
            The model, in training mode.

        Example:
            >>> model = CTReporterModel.from_encoder("runs/t3d", "HuggingFaceTB/SmolLM2-135M-Instruct")
        """
        pretrained, name = pretrained_model(source), str(language_model)
        if settings.get("limit_vocabulary") and not output_tokens:
            raise ModelError("limit_vocabulary needs output_tokens", "Pass processor.tokens_in(reports).")
        settings["language_model_id"] = settings.get("language_model_id") or as_repo_id(name)
        text_config = language.load_language_config(name, **(settings.pop("text_config", None) or {}))
        settings |= {"limit_vocabulary": bool(output_tokens), "num_output_tokens": len(output_tokens or ()) or None}
        settings.setdefault("shared_tokens_only", True)
        config = cls._config_on(pretrained, text_config=text_config, **settings)

        # Loaded first and passed in, so that a large model is never also initialised at random.
        causal_lm = language.load_language_model(name, text_config, dtype=language_dtype)
        causal_lm.config.dtype = torch.float32  # the saved model loads in one type
        token_ids = torch.tensor(sorted(output_tokens)) if output_tokens else None
        if token_ids is not None:
            language.narrow_output(causal_lm, len(token_ids), token_ids)
        config.text_config = causal_lm.config
        model = cls(config, causal_lm).train()
        model.output_tokens = token_ids
        tokenizer, words = load_tokenizer(name), model.get_input_embeddings()
        model.generation_config = _greedy(causal_lm.generation_config, tokenizer)
        if config.findings_first:
            ids = partial(tokenizer.encode, add_special_tokens=False, return_tensors="pt")
            model.projector.init_findings(config.findings, lambda text: words(ids(f" {text}"))[0].float().mean(0))
        model._copy_encoder(pretrained)
        return model

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def read_scans(
        self, pixel_values: Tensor, finding_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Findings | None]:
        """Each scan's `scan_tokens`, `scan_offset` and predicted findings. Training gives `finding_states` instead."""
        head = self.findings_head if finding_states is None else None
        if head is not None and self.config.skill is None:
            remedy = "Call ctvlp.fit_findings(model, processor, train, validation)."
            raise ModelError("the reporter decides its findings first, and that layer was never fitted", remedy)
        features, findings = self.encoder.encode_image(pixel_values), None
        embedding: Any = self.encoder.project_image(features) if self.config.embedding_token or head else None
        if head is not None:
            findings = head(head.features(features.feature_map, embedding), self.config.threshold)
            finding_states = torch.where(findings.present, PRESENT, head.absent_states)
        tokens, offset = self.projector(features.feature_map, embedding, finding_states)
        return tokens, offset, findings

    def finding_features(self, pixel_values: Tensor) -> Tensor:
        """What the findings are decided from, (batch, features)."""
        features = self.encoder.encode_image(pixel_values)
        return FindingsHead.features(features.feature_map, self.encoder.project_image(features))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        scan_positions: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        scan_tokens: Tensor | None = None,
        scan_offset: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **inputs: Any,
    ) -> ReporterOutput:
        """Predict each next token, given the scan.

        Args:
            input_ids, attention_mask: (batch, tokens), with room for the scan's tokens at `scan_positions`.
            pixel_values: (batch, channels, depth, height, width).
            scan_positions: (batch, scan tokens).
            labels: Like `input_ids`, with -100 off the report.
            scan_tokens, scan_offset: What `read_scans` gave, in place of `pixel_values`.
            inputs: The reports' `finding_states`. Also `output_hidden_states`, `output_attentions` and `return_dict`.

        Returns:
            A `ReporterOutput`: `logits` (batch, tokens, vocabulary), or with `labels` the `loss`.

        Example:
            >>> model(**processor("scan.nii.gz", return_tensors="pt")).logits[:, -1]
        """
        if input_ids is None:
            raise ModelError("the reporter was given no input_ids", f"{_USE_THE_PROCESSOR} {USE_THE_COLLATOR}")
        self.update_training_stats(inputs)
        if "layout_id" in inputs and (inputs["layout_id"] != layout_id(self.config.findings)).any():
            remedy = "Give both findings_first=True, and the model findings=processor.settings.findings."
            raise ModelError("the processor's findings, or their order, differ from the model's", remedy)
        if pixel_values is not None:
            scan_tokens, scan_offset, _ = self.read_scans(pixel_values, inputs.get("finding_states"))
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache, "use_cache": use_cache}
        given |= self._output_flags(inputs)
        if labels is not None:
            targets = self._output_rows(F.pad(labels[:, 1:], (0, 1), value=IGNORED))
            logits_to_keep, given["use_cache"] = targets != IGNORED, False
        given["logits_to_keep"] = logits_to_keep if self._keeps_logits else None
        options = {name: value for name, value in given.items() if value is not None}
        embeds = self._embed(input_ids, scan_tokens, scan_positions, cache.get_seq_length() if cache is not None else 0)
        embeds = embeds if scan_offset is None else embeds + scan_offset.to(embeds)
        with eager_attention(self.language_model, "output_attentions" in options):
            outputs = self.language_model(inputs_embeds=embeds, return_dict=True, **options)
        states = {name: outputs.get(name) for name in ("cache", "hidden_states", "attentions")}
        if labels is None:
            return ReporterOutput(logits=self._full_vocabulary_logits(outputs.logits), **states)
        logits = outputs.logits if outputs.logits.ndim == 2 else outputs.logits[logits_to_keep]
        loss = F.cross_entropy(logits.float(), targets[logits_to_keep], reduction="none").mean()
        statistics = {"report_tokens": (targets != IGNORED).sum(1).float().mean()}
        return ReporterOutput(loss=loss, losses={"report": loss}, statistics=statistics, **states)

    def generate(self, *args: Any, pixel_values: Tensor | None = None, **options: Any) -> Any:
        """As for any causal language model. Each scan is read once, however many beams or samples there are.

        Args:
            pixel_values: (batch, channels, depth, height, width).
            options: The rest of the processor's output, and the options of transformers' `generate`.

        Returns:
            Token ids (batch, tokens): each prompt, then its report.

        Example:
            >>> inputs = processor("scan.nii.gz", return_tensors="pt")
            >>> ids = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
            >>> processor.batch_decode(ids, skip_special_tokens=True)
        """
        self.warn_if_only_phantoms()
        with self.evaluating():
            if pixel_values is not None:
                options["scan_tokens"], options["scan_offset"], _ = self.read_scans(pixel_values.to(self.device))
            return super().generate(*args, **options)

    def stage_of(self, name: str) -> int:
        """The stage in which a parameter, named as by `named_parameters`, starts to train."""
        is_early = self.config.embedding_stage == 1 and self.get_parameter(name) is self.get_input_embeddings().weight
        return 1 if is_early or name.startswith("projector.") else 2

    def save_pretrained(
        self,
        save_directory: StrPath,
        *,
        merge: bool | None = None,
        adapter_only: bool | None = None,
        state_dict: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Save the whole model; with `merge`, LoRA added into its weights; or with `adapter_only`, just what trained.

        `from_pretrained` loads all three. The model itself does not change.

        Args:
            save_directory: The folder.
            merge, adapter_only: At most one of them. By default, as the config says.
            options: Those of transformers.

        Example:
            >>> model.save_pretrained("reporter", merge=True)
        """
        if options.get("push_to_hub"):
            self._check_upload()
            options["private"] = options.get("private") is not False
        merge = (self.merge_on_save and not adapter_only) if merge is None else merge
        if merge and adapter_only:
            raise ModelError("a model cannot be saved both merged and as an adapter", "Choose one.")
        self.update_config()
        saved = copy.deepcopy(self.config)
        saved.adapter_only = (saved.adapter_only and not merge) if adapter_only is None else adapter_only
        saved.lora_rank = 0 if merge else saved.lora_rank
        saved.check()
        weights = self.state_dict() if state_dict is None else state_dict
        if weights and merge and self.config.lora_rank:
            weights = language.merge_lora(self, weights)
        elif weights and (saved.adapter_only or self.saves_checkpoint):
            weights = language.without_base(weights, self._trained_weights())
            options["max_shard_size"] = "1000GB"
        config, self.config = self.config, saved
        try:
            super().save_pretrained(save_directory, state_dict=weights, **options)
        finally:
            self.config = config

    def push_to_hub(self, *args: Any, private: bool | None = True, **options: Any) -> Any:
        """As in transformers, but a new repo is private unless `private=False`: a reporter can memorise reports."""
        self._check_upload()
        return super().push_to_hub(*args, private=private is not False, **options)

    def _check_upload(self) -> None:
        if self.config.holds_rare_words:
            raise ModelError("the reporter lists every word of its training reports", "Upload it with `ctvlp publish`.")

    def drop_rare_words(self, processor: CTReporterProcessor) -> None:
        """Remove the output tokens that could identify a patient, from a model that `holds_rare_words`."""
        assert self.output_tokens is not None
        harmless = harmless_words(processor.settings.findings, processor.vocabulary)
        keep = torch.tensor(harmless_tokens(self.output_tokens.tolist(), harmless, processor.tokenizer))
        if 2 * keep.sum() < len(keep):
            cause = "this reporter, of an earlier ctvlp, lists every word of its training reports"
            raise ModelError(cause, "Without those that may be a patient's it could not write. Train it again.")
        if dropped := [processor.tokenizer.decode(token).strip() for token in self.output_tokens[~keep].tolist()]:
            warn(
                "This reporter, of an earlier ctvlp, lists every word of its training reports. The published "
                f"copy cannot write {len(dropped)} tokens that may be a patient's, such as {', '.join(dropped[:12])}. "
                "Train it again to keep those that many patients share."
            )
        language.narrow_output(self.language_model, int(keep.sum()), keep.nonzero()[:, 0])
        self.output_tokens = self.output_tokens[keep]
        self.config.update({"num_output_tokens": len(self.output_tokens), "shared_tokens_only": True})

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, source: StrPath, *args: Any, language_model_path: StrPath | None = None, **options: Any
    ) -> Any:
        """`language_model_path` is a folder that holds an adapter's language model, in place of its repo."""
        repo, name = only(options, REPO_OPTIONS), str(source)
        if (options.get("adapter_kwargs") or {}).get("_adapter_model_path") or find_adapter(source, **repo):
            # A peft adapter. The base class calls this method again for the model beneath it.
            return super().from_pretrained(source, *args, language_model_path=language_model_path, **options)
        config = options.get("config")
        if not isinstance(config, CTReporterConfig):
            config = CTReporterConfig.from_pretrained(config or name, **repo)
        if not options.get("generation_config") and not find_file(source, "generation_config.json", **repo):
            remedy = "Copy it back from the original: it says where a report ends."
            raise ModelError("holds no generation_config.json", remedy, source=name)
        if not (config.lora_rank and (adapter := language.read_adapter(name, repo))):
            return super().from_pretrained(source, *args, **options)
        options["config"] = config = copy.deepcopy(config)
        config.update({key: options.pop(key) for key in _CONFIG_FIELDS & options.keys()})
        options.setdefault("generation_config", GenerationConfig.from_pretrained(name, **repo))
        weights = language.load_base(adapter, name, config, language_model_path, options)
        loaded = super().from_pretrained(None, *args, state_dict=weights, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = name
        return loaded

    def load_state_dict(self, state_dict: dict[str, Tensor], *args: Any, **options: Any) -> Any:
        """An adapter's weights, from which `Trainer` may resume, leave the base weights in place."""
        if language.BASE_SAMPLE in state_dict:
            base = self.language_model.state_dict(prefix=language.PREFIX)
            state_dict = language.with_base(state_dict, base, str(self.config.language_model_id))
        return super().load_state_dict(state_dict, *args, **options)

    def _embed(self, input_ids: Tensor, tokens: Tensor | None, positions: Tensor | None, cached: int) -> Tensor:
        """`positions` count from the start of the sequence, whose first `cached` tokens are not in `input_ids`."""
        embeds = self.get_input_embeddings()(input_ids)
        if tokens is None or positions is None:
            if not cached or self.config.embedding_offset:
                raise ModelError("a report needs a scan's pixel_values and its scan_positions", _USE_THE_PROCESSOR)
            return embeds
        if positions.shape != tokens.shape[:2]:
            cause = f"the prompts have room for {tuple(positions.shape)} scan tokens, not {tuple(tokens.shape[:2])}"
            raise ModelError(cause, "Give each prompt one scan, and the processor the model's token settings.")
        index = torch.arange(input_ids.shape[1], device=positions.device) + cached - positions[:, :1]
        is_scan = (index >= 0) & (index < tokens.shape[1])
        placed = tokens.take_along_dim(index.clamp(0, tokens.shape[1] - 1).to(tokens.device)[..., None], dim=1)
        return torch.where(is_scan.to(embeds.device)[..., None], placed.to(embeds), embeds)

    def _output_rows(self, token_ids: Tensor) -> Tensor:
        """Each token's row in the output layer, or `IGNORED` if the limited vocabulary lacks the token."""
        if self.output_tokens is None:
            return token_ids
        rows = torch.searchsorted(self.output_tokens, token_ids).clamp(max=len(self.output_tokens) - 1)
        return rows.where(self.output_tokens[rows] == token_ids, IGNORED)

    def _full_vocabulary_logits(self, logits: Tensor) -> Tensor:
        if self.output_tokens is None:
            return logits
        whole = logits.new_full((*logits.shape[:-1], self.config.text_config.vocab_size), -torch.inf)
        return whole.index_copy(-1, self.output_tokens.to(logits.device), logits)

    def _trained_weights(self) -> set[str]:
        """The names, within the language model, of the weights that either stage trains."""
        config, words, head = self.config, self.get_input_embeddings(), self.get_output_embeddings()
        trains_words = config.embedding_stage is not None
        trains_head = bool(config.num_output_tokens) or (trains_words and not config.lora_rank)
        is_trained = {id(weight): trains_head for weight in head.parameters()} | {id(words.weight): trains_words}
        return {
            name
            for name, weight in self.language_model.named_parameters()
            if is_trained.get(id(weight), not config.lora_rank or ".lora_" in name)
        }

    def _frozen_towers(self) -> list[nn.Module]:
        return super()._frozen_towers() + ([self.language_model] if self.config.freeze_language_model else [])

    def _freeze(self) -> None:
        trained = self._trained_weights()
        for name, weight in self.language_model.named_parameters():
            weight.requires_grad_(name in trained)
        if not self.config.embedding_token:  # nothing else reaches the method's pooling and projection
            for name, weight in self.encoder.named_parameters():
                weight.requires_grad_(name.startswith("vision_model."))
        super()._freeze()


def _greedy(original: GenerationConfig, tokenizer: Any) -> GenerationConfig:
    """A chat model's sampling and repetition penalty do not suit reports, so only its end tokens carry over."""
    ends = original.eos_token_id if isinstance(original.eos_token_id, list) else [original.eos_token_id]
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=[end for end in dict.fromkeys([tokenizer.eos_token_id, *ends]) if end is not None],
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        max_new_tokens=DEFAULT_REPORT_TOKENS,
    )
