"""One optimiser step on a batch that was collated beforehand, so that crops and sentences are given."""

import torch
from safetensors.torch import load_file
from torch import nn

from ctvlp.training.loop.arguments import training_arguments
from ctvlp.training.loop.trainer import StudyTrainer
from tests import tiny
from tests.heads import tiny_classifier


def fixed_model(name, backbone, **settings):
    """It has no dropout, and its normalisation statistics are fixed."""
    if name == "classifier":
        torch.manual_seed(0)
        model = tiny_classifier.model(backbone=backbone)
    else:
        model = tiny.model(name, backbone, freeze_vision=False, **settings)
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.eval().train = lambda _mode=True, norm=norm: norm
    return model


def expected_step(batch, name, backbone, size, **_):
    """The loss and gradients of one process, with no Trainer."""
    model = fixed_model(name, backbone).train()
    loss = model(**{key: value[:size] for key, value in load_file(batch).items()}, return_loss=True).loss
    loss.backward()
    return {"loss": loss.detach(), **tiny.gradients(model)}


def trainer_step(batch, folder, name, backbone, size, micro_batch_size=None, **training):
    """The same, read off what SGD at a rate of 1 does to the weights."""
    settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    settings |= {"max_steps": 1, "global_batch_size": size, "train_sampling_strategy": "sequential"}
    args = training_arguments(settings | {"save_strategy": "no", "dataloader_num_workers": 0} | training, folder)
    model, tensors = fixed_model(name, backbone, micro_batch_size=micro_batch_size), load_file(batch)
    before = {key: weight.detach().clone() for key, weight in model.named_parameters() if weight.requires_grad}

    def collator(rows):
        return {key: value[rows] for key, value in tensors.items()} | {"return_loss": True}

    trainer = StudyTrainer(model, args, collator, list(range(size)), progress=lambda *_: None)
    loss = trainer.train().training_loss
    with trainer.gathered_model():
        moved = {key: weight - model.get_parameter(key).detach().cpu() for key, weight in before.items()}
    return {"loss": torch.tensor(loss), **moved}


def largest_error(found, expected):
    """In the loss, and in any gradient; relative to that tensor's largest value, where that is above 1."""
    assert found.keys() == expected.keys()
    return max(
        ((found[key] - value).abs().max() / value.abs().max().clamp(min=1)).item() for key, value in expected.items()
    )
