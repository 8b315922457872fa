"""Writes the configs and cards of the planned repos, from the `paper` recipes: python -m tests.hub.planned"""

import json
from dataclasses import asdict
from pathlib import Path

from transformers import BertTokenizer

from ctvlp.hub.cards import named, new_card
from ctvlp.hub.terms import COHORTS, UNKNOWN, Source, base_models
from ctvlp.training import load_recipe
from ctvlp.training.assembly import build_processor
from ctvlp.volumes.processor import SETTING_TYPES

ROOT = Path(__file__).parents[2]
REPORTERS = {"t3d": "reporter-t3d", "spectrum": "reporter", "scale-vlp": "reporter-scale-vlp"}
"""Each method's recipe, with its reporter's."""

# What a run reads from its towers, written out so that nothing is downloaded.
TOWERS = {
    "ncbi/MedCPT-Query-Encoder": {"model_type": "bert"},
    "emilyalsentzer/Bio_ClinicalBERT": {"model_type": "bert", "vocab_size": 28996},
    "google/vit-base-patch16-224": {"layer_norm_eps": 1e-12, "input_mean": 0.5, "input_std": 0.5},
    "meta-llama/Llama-2-7b-hf": {"model_type": "llama", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    "Qwen/Qwen2.5-7B-Instruct": {
        **{"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944},
        **{"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "max_window_layers": 28},
        **{"rope_theta": 1e6, "bos_token_id": 151643, "eos_token_id": 151645},
    },
}
LICENCES = {
    "google/vit-base-patch16-224": "apache-2.0",
    "meta-llama/Llama-2-7b-hf": "llama2",
    "Qwen/Qwen2.5-7B-Instruct": "apache-2.0",
}


def method(recipe):
    processor = build_processor(recipe, [], needs_text=False)
    settings = recipe.model | {name: getattr(processor.settings, name) for name in processor.shared_with_config}
    if vision := recipe.towers.get("vision"):
        size = {"volume_size": list(processor.feature_extractor.shape)}
        settings["vision_config"] = TOWERS[vision] | size | settings["vision_config"]
    config = recipe.classes.config(**settings, text_config=TOWERS[recipe.towers["text"]])
    return config, processor.use_loss_terms(config)


def reporter(recipe, encoder, pretrained):
    language = recipe.towers["text"]
    thawed = encoder.to_dict() | {"freeze_vision": False}
    config = recipe.classes.config(
        **recipe.model, encoder_config=thawed, text_config=TOWERS[language], language_model_id=language
    )
    settings = {name: value for name, value in recipe.processor.items() if name not in SETTING_TYPES}
    settings |= {name: getattr(config, name) for name in recipe.classes.processor.shared_with_config}
    return config, recipe.classes.processor(pretrained.feature_extractor, BertTokenizer(eos_token="[SEP]"), **settings)


def sources_of(recipe):
    models = base_models(asdict(recipe)).items()
    return [Source(f"{role} model", name, LICENCES.get(name, UNKNOWN), name) for role, name in models]


def repo_files(name, recipe, config, processor, sources, command):
    config.architectures = [recipe.classes.model.__name__]
    saved = processor.to_dict()
    saved["settings"].pop("vocabulary", None)  # the default one, which a run saves whole
    settings = {"config.json": config.to_diff_dict(), "processor_config.json": saved}
    del settings["config.json"]["transformers_version"]
    notice = (
        f"**No weights are published as `ctvlp/{name}`.** This card describes what these commands make from CT-RATE, "
        f"and such a run writes its own, with its counts and results.\n\n```\n{command} --data manifest.csv "
        f"--out runs/{name}\nctvlp publish runs/{name} ctvlp/{name} --local\n```"
    )
    card = named(new_card(config, processor, sources, recipe=asdict(recipe), notice=notice), f"ctvlp/{name}")
    return {f"model_cards/{name}.md": str(card)} | {
        f"hub_configs/repos/{name}/{file}": json.dumps(content, indent=2, sort_keys=True) + "\n"
        for file, content in settings.items()
    }


def planned_files():
    """The text of each file, by its path in the checkout."""
    files = {}
    for name, reporter_name in REPORTERS.items():
        recipe, head = load_recipe(name, "paper"), load_recipe(reporter_name, "paper")
        parts, sources = method(recipe), [COHORTS["CT-RATE"], *sources_of(recipe)]
        command = f"ctvlp train {reporter_name} --from runs/{name}"
        files |= repo_files(f"{name}-reporter", head, *reporter(head, *parts), sources + sources_of(head), command)
        files |= repo_files(name, recipe, *parts, sources, f"ctvlp train {name}")
    return files


if __name__ == "__main__":
    for path, text in planned_files().items():
        (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / path).write_text(text, encoding="utf-8")
