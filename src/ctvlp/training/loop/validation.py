"""`Trainer`'s evaluation loop, for processes whose shares of a batch may differ in size."""

from accelerate.utils import recursively_apply, send_to_device
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ctvlp.core.distributed import all_gather_object
from ctvlp.training.loop.loader import ShardLoader
from ctvlp.training.loop.resumable import ResumableTrainer


def evaluate_shards(
    trainer: ResumableTrainer,
    loader: ShardLoader,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> EvalLoopOutput:
    """The loss is the mean over studies. `compute_metrics` gets each study once, in order, on every process."""
    loss_only = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    model, count = trainer.model_wrapped, len(loader.dataset)  # type: ignore[arg-type]
    model.eval()
    trainer.callback_handler.eval_dataloader = loader
    losses: list[tuple[float, int]] = []
    predictions, labels = EvalLoopContainer(), EvalLoopContainer()
    for batch in loader:
        trainer.stop_evaluating_if_terminated()
        loss, logits, truth = trainer.prediction_step(model, batch, loss_only, ignore_keys=ignore_keys)
        if logits is not None and trainer.preprocess_logits_for_metrics:
            logits = trainer.preprocess_logits_for_metrics(logits, truth)
        for size, *parts in all_gather_object(send_to_device((len(batch.shard.rows), loss, logits, truth), "cpu")):
            losses += [] if parts[0] is None else [(parts[0].item(), size)]
            for container, part in zip((predictions, labels), parts[1:], strict=True):
                if part is not None:
                    container.add(part)
        predictions.to_cpu_and_numpy()
        labels.to_cpu_and_numpy()
        trainer.control = trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)

    # Only where there are fewer rows than processes have any been repeated.
    found, expected = (
        recursively_apply(lambda array: array[:count], part.get_arrays(), test_type=lambda item: hasattr(item, "shape"))
        for part in (predictions, labels)
    )
    metrics = {}
    if trainer.compute_metrics and found is not None and expected is not None:
        metrics = denumpify_detensorize(trainer.compute_metrics(EvalPrediction(found, expected)))
    if losses:
        metrics["loss"] = sum(loss * size for loss, size in losses) / sum(size for _, size in losses)
    prefix = f"{metric_key_prefix}_"
    return EvalLoopOutput(found, expected, {prefix + key.removeprefix(prefix): metrics[key] for key in metrics}, count)
