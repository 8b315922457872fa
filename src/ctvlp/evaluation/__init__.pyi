from .entrants import Encoder as Encoder
from .evaluator import HELD_OUT_PROMPTS as HELD_OUT_PROMPTS
from .evidence import erasure_metrics as erasure_metrics, erasure_table as erasure_table
from .metrics.bootstrap import Sample as Sample
from .metrics.functional import (
    classification_metrics as classification_metrics,
    retrieval_metrics as retrieval_metrics,
    volume_retrieval_metrics as volume_retrieval_metrics,
)
from .monitoring import (
    ClassificationMetrics as ClassificationMetrics,
    ZeroShotMetrics as ZeroShotMetrics,
    watch_zero_shot as watch_zero_shot,
)
from .prediction_files import write_vlm3d as write_vlm3d
from .run import benchmark as benchmark, evaluate as evaluate
