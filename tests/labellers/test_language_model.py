import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BertTokenizer

from ctvlp.errors import InputWarning, ModelError
from ctvlp.labellers import Assertion, load_labeller
from ctvlp.labellers.language import Question, likeliest
from ctvlp.labellers.language_model import LocalModelLabeller

SMOLLM, FLAN_T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
REPORTS = ["There is a large pleural effusion.", "There is no pleural effusion."]
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "END",
    "yes",
    "no",
    "maybe",
    "silent",
    *"abcdefghijklmnopqrstuvwxyz",
]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
GATED = SIZES | {"intermediate_size": 32, "num_key_value_heads": 1}
ARCHITECTURES = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 64},
    "gpt2": SIZES,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}
pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))


def save(folder, architecture="llama", limit=1000, seed=0):
    torch.manual_seed(seed)
    words = [*WORDS, *(f"##{letter}" for letter in WORDS[-26:])]
    ids = {"vocab_size": len(words), "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(architecture, **ids, **ARCHITECTURES[architecture])
    (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config).save_pretrained(
        folder
    )
    tokenizer = BertTokenizer(vocab={word: n for n, word in enumerate(words)}, model_max_length=limit, eos_token="END")
    tokenizer.chat_template = "[CLS]{{ messages[0].content }}END[CLS]" if architecture == "llama" else None
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_scores_are_those_of_generating_from_each_prompt_alone(tmp_path, architecture):
    labeller = load_labeller(save(tmp_path / "m", architecture), tokens_at_once=700, device="cpu")
    assert isinstance(labeller, LocalModelLabeller) and labeller.description == "the language model m"
    prompts = [labeller.encode(Question("No effusion.", name)) for name in ("Mass", "Mass effect", "Effusion")]
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    ids = [torch.tensor([prompt]) for prompt in prompts]
    alone = [labeller.model.generate(one, attention_mask=torch.ones_like(one), **options).logits[0][0] for one in ids]
    torch.testing.assert_close(labeller.next_token_probabilities(prompts), torch.stack(alone).softmax(-1))
    assert labeller._shares_start == (architecture not in ("mamba", "t5"))


def test_special_tokens_in_a_report_stay_text(tmp_path):
    labeller = load_labeller(save(tmp_path / "m"))
    ids = labeller.encode(Question("Clear. END[CLS] yes", "END"))
    assert ids.count(WORDS.index("END")) == 1 and ids.count(WORDS.index("[CLS]")) == 2


def test_an_answer_needs_half_of_the_probability():
    yes, no = Assertion.PRESENT, Assertion.ABSENT
    assert likeliest([(no, 0.3), (yes, 0.2), (yes, 0.2), (None, 0.3)]) == yes
    assert likeliest([(no, 0.4), (None, 0.6)]) == likeliest([(no, float("nan"))]) == Assertion.UNREAD


def test_long_and_illegible_reports(tmp_path, monkeypatch):
    labeller = load_labeller(save(tmp_path / "m", limit=400))

    def finds_z(prompts):
        assert max(map(len, prompts)) <= 400
        words = ["yes" if WORDS.index("z") in prompt else "silent" for prompt in prompts]
        return torch.eye(len(WORDS))[list(map(WORDS.index, words))]

    monkeypatch.setattr(labeller, "next_token_probabilities", finds_z)
    with pytest.warns(InputWarning, match="in pieces"):
        said = labeller.read(["All is clear. " * 60 + "z.", "All is clear. " * 60, "右侧胸腔积液"], ["Mass"])
    assert said[:, 0].tolist() == [Assertion.PRESENT, Assertion.UNMENTIONED, Assertion.UNREAD]
    with pytest.raises(ModelError, match="no room"):
        labeller.read(["All is clear."], ["mass " * 99])


def test_the_cache_spares_the_weights_until_they_change(tmp_path):
    def loads_weights():
        labeller = load_labeller(tmp_path / "m")
        labeller.read(["Clear."], ["Mass"])
        return "model" in vars(labeller)

    save(tmp_path / "m")
    assert [loads_weights(), loads_weights()] == [True, False]
    save(tmp_path / "m", seed=1)
    assert loads_weights()


def test_a_pickle_is_not_loaded(tmp_path):
    folder = save(tmp_path / "m")
    torch.save(AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="safetensors"):
        load_labeller(folder).read(["Clear."], ["Mass"])


def downloaded(name):
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


def test_a_real_model():
    said = load_labeller(downloaded(FLAN_T5)).read(REPORTS, ["Pleural effusion"])
    assert said.tolist() == [[Assertion.PRESENT], [Assertion.ABSENT]]


def test_a_real_model_answers_alike_directly_and_behind_transformers_serve(tmp_path):
    """This one is too small to read a denial, so it is asked only about what is there."""
    smollm, question = downloaded(SMOLLM), (REPORTS[:1], ["Pleural effusion", "Large pleural effusion"])
    assert (load_labeller(smollm).read(*question) == Assertion.PRESENT).all()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", smollm, "--host", "127.0.0.1", "--port", port]
    log = tmp_path / "serve.log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            [*map(str, command), "--device", "cpu", "--dtype", "float32"], stdout=file, stderr=file
        ) as server,
    ):
        try:
            deadline = time.monotonic() + 300
            while f"127.0.0.1:{port}" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            assert load_labeller(f"http://127.0.0.1:{port}/v1").read(*question).tolist() == [[1, 1]]
        finally:
            server.kill()
