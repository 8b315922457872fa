import pytest
import torch
from transformers import pipeline

from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


def loss_and_gradient(model, batch, bf16=False):
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        loss = model(
            **{key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
        ).loss
    loss.backward()
    return loss.item(), torch.cat([gradient.flatten() for gradient in tiny.gradients(model).values()]).cpu()


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
@pytest.mark.parametrize("name", tiny.NAMES)
def test_cuda_follows_the_cpu_in_fp32_in_bf16_and_in_micro_batches(name, backbone, phantoms, text_encoder):
    batch = tiny.batch(name, phantoms["train"].select(range(12)), text_encoder)
    loss, gradient = loss_and_gradient(tiny.model(name, backbone, freeze_vision=False).eval(), batch)
    for bf16, size, tolerance in ((False, None, 5e-3), (False, 5, 5e-3), (True, None, 0.05), (True, 5, 0.05)):
        model = tiny.model(name, backbone, freeze_vision=False, micro_batch_size=size).eval().cuda()
        own_loss, own_gradient = loss_and_gradient(model, batch, bf16)
        assert own_loss == pytest.approx(loss, rel=tolerance)
        assert torch.cosine_similarity(own_gradient, gradient, dim=0) > 1 - tolerance


def test_a_model_trained_on_cuda_scores_alike_on_either_device(trained, phantoms):
    scores = [
        {
            entry["label"]: entry["score"]
            for entry in pipeline("ct-zero-shot", trained, device=device)(phantoms["test"][0])
        }
        for device in ("cpu", "cuda")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=5e-3)
