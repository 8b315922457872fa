"""What keeps a large language model small while it trains."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from ctvlp.errors import InputWarning, ModelError
from ctvlp.models.contrastive.layers import adaptive_pool
from ctvlp.models.methods.scale_vlp import knowledge
from ctvlp.tasks.reporting import CTReporterModel
from ctvlp.tasks.reporting.job import TwoStageTrainer
from ctvlp.training import load_recipe, train
from tests import tiny
from tests.heads import tiny_reporter

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
UP = "language_model.model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def in_bf16(tmp_path_factory):
    folder = shutil.copytree(tiny_reporter.language_model(), tmp_path_factory.mktemp("bf16") / "llama")
    AutoModelForCausalLM.from_pretrained(tiny_reporter.language_model(), dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("bf16", [True, False])
def test_frozen_weights_follow_the_run_and_stay_out_of_its_checkpoints(
    bf16, in_bf16, trained, phantom_manifest, tmp_path, monkeypatch
):
    settings = {"training__bf16": bf16, "training__save_strategy": "steps", "training__save_steps": 2}
    recipe = load_recipe("reporter", "small", tiny_reporter.assignments(in_bf16, **settings)[1::2])
    step, types = TwoStageTrainer.training_step, set()

    def interrupted(trainer, *args):
        types.update((weight.requires_grad, weight.dtype) for weight in trainer.model.language_model.parameters())
        if trainer.state.global_step == 2:
            raise KeyboardInterrupt
        return step(trainer, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TwoStageTrainer, "training_step", interrupted)
        train(recipe, [phantom_manifest], tmp_path / "resumed", start=trained)
    assert types == {(True, torch.float32), (False, torch.bfloat16 if bf16 else torch.float32)}

    checkpoint = tmp_path / "resumed/checkpoints/checkpoint-2"
    saved = load_file(checkpoint / "model.safetensors")
    assert f"{UP}.lora_A.default.weight" in saved and f"{UP}.base_layer.weight" not in saved
    with pytest.raises(ModelError, match="language_model_path"):
        CTReporterModel.from_pretrained(checkpoint)
    opened = CTReporterModel.from_pretrained(checkpoint, language_model_path=in_bf16).state_dict()
    assert all(opened[name].equal(saved[name]) for name in saved if ".lora_" in name)

    for name in ("resumed", "whole"):
        train(recipe, [phantom_manifest], tmp_path / name, start=trained)
    resumed, whole = (CTReporterModel.from_pretrained(tmp_path / name).state_dict() for name in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert {weight.dtype for weight in whole.values() if weight.is_floating_point()} == {torch.float32}
    assert not whole[f"{UP}.weight"].equal(whole[f"{UP}.weight"].bfloat16().float())  # the update was not rounded


def test_lora_starts_the_same_on_weights_of_any_type(in_bf16):
    stored, widened = (
        CTReporterModel.from_encoder(tiny.model(), in_bf16, language_dtype=dtype) for dtype in ("auto", torch.float32)
    )
    assert stored.get_input_embeddings().weight.dtype == torch.bfloat16
    torch.testing.assert_close(stored.float().state_dict(), widened.state_dict(), rtol=0, atol=0)


@given(st.tuples(*[st.integers(1, 9)] * 3), st.tuples(*[st.integers(1, 5)] * 3))
def test_adaptive_pooling_is_torch_s(shape, grid):
    volumes = torch.randn(2, 2, *shape, generator=torch.Generator().manual_seed(0))
    assert adaptive_pool(volumes, grid, torch.amax).equal(F.adaptive_max_pool3d(volumes, grid))
    torch.testing.assert_close(adaptive_pool(volumes, grid, torch.mean), F.adaptive_avg_pool3d(volumes, grid))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the warning is for CPUs")
def test_a_7b_knowledge_model_on_a_cpu_warns_before_it_loads(tmp_path):
    folder = shutil.copytree(tiny_reporter.language_model("qwen2"), tmp_path / "7b")
    config = AutoModelForCausalLM.from_pretrained(folder).config
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    type(config)(**sizes, num_attention_heads=28, num_key_value_heads=4).save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    reports = [f"{number:0350}" for number in range(2400)]  # a token a digit
    with pytest.warns(InputWarning, match=r"2,400 reports .* 28 GB .* 3\.0 hours"), pytest.raises(ModelError):
        knowledge.knowledge_vectors(str(folder), reports)
