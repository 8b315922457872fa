from .evaluation.evaluator import Evaluator as Evaluator
from .inference.pipeline import ScanPipeline as ScanPipeline
from .inference.task import Task as Task, register_task as register_task
from .models.base.processing_base import ScanProcessor as ScanProcessor
from .models.head import HeadConfig as HeadConfig, HeadModel as HeadModel, HeadOutput as HeadOutput
from .training.job import HeadJob as HeadJob
from .training.run import train as train
from .tasks.pretraining.thresholds import fit_thresholds as fit_thresholds
from .conversion import convert as convert
from .data import load_studies as load_studies
from .data.dataset.collator import StudyCollator as StudyCollator
from .data.cache.preparation import prepare as prepare
from .errors import InputError as InputError, InputWarning as InputWarning
from .evaluation.modules import load_metric as load_metric, metric_path as metric_path
from .evaluation.text import export_pairs as export_pairs, score_reports as score_reports
from .hub.uploading import publish as publish
from .reports.concepts import mine_concepts as mine_concepts
from .tasks.classification.pipeline import Classifier as Classifier
from .inference.explain.explaining import write_explanations as write_explanations
from .inference.explain.heat_maps import Explainer as Explainer
from .inference.index.building import build_index as build_index
from .inference.explain.explaining import draw_planes as draw_planes
from .inference.index.search import ScanIndex as ScanIndex
from .labellers import Assertion as Assertion, Labeller as Labeller, register_labeller as register_labeller
from .models import (
    ContrastiveModel as ContrastiveModel,
    ContrastiveProcessor as ContrastiveProcessor,
    register_method as register_method,
)
from .models.backbones import (
    FeatureInfo as FeatureInfo,
    I3DConfig as I3DConfig,
    PrimusConfig as PrimusConfig,
    ResNet3DConfig as ResNet3DConfig,
    ViT3DConfig as ViT3DConfig,
    VisionBackbone as VisionBackbone,
    VisionConfig as VisionConfig,
    VisionFeatures as VisionFeatures,
    register_backbone as register_backbone,
)
from .models.methods.colipri import (
    ColipriConfig as ColipriConfig,
    ColipriModel as ColipriModel,
    ColipriProcessor as ColipriProcessor,
)
from .models.losses import LossTerm as LossTerm, register_loss_term as register_loss_term
from .models.methods.merlin import (
    MerlinConfig as MerlinConfig,
    MerlinModel as MerlinModel,
    MerlinProcessor as MerlinProcessor,
)
from .models.methods.baselines import (
    CTCLIPConfig as CTCLIPConfig,
    CTCLIPModel as CTCLIPModel,
    CTSigLIPConfig as CTSigLIPConfig,
    CTSigLIPModel as CTSigLIPModel,
)
from .models.contrastive.configuration_contrastive import ContrastiveConfig as ContrastiveConfig
from .tasks.classification import (
    CTClassifierConfig as CTClassifierConfig,
    CTClassifierModel as CTClassifierModel,
    CTClassifierProcessor as CTClassifierProcessor,
)
from .tasks.reporting import (
    CTReporterConfig as CTReporterConfig,
    CTReporterModel as CTReporterModel,
    CTReporterProcessor as CTReporterProcessor,
)
from .tasks.reporting.findings.fitting import fit_findings as fit_findings
from .tasks.segmentation import (
    CTSegmenterConfig as CTSegmenterConfig,
    CTSegmenterModel as CTSegmenterModel,
    CTSegmenterProcessor as CTSegmenterProcessor,
)
from .models.methods.organic3d import (
    Organic3DConfig as Organic3DConfig,
    Organic3DModel as Organic3DModel,
    Organic3DProcessor as Organic3DProcessor,
)
from .models.methods.scale_vlp import (
    ScaleVLPConfig as ScaleVLPConfig,
    ScaleVLPModel as ScaleVLPModel,
    ScaleVLPProcessor as ScaleVLPProcessor,
)
from .models.methods.spectrum import (
    SpectrumConfig as SpectrumConfig,
    SpectrumModel as SpectrumModel,
    SpectrumProcessor as SpectrumProcessor,
)
from .models.methods.t3d import T3DConfig as T3DConfig, T3DModel as T3DModel, T3DProcessor as T3DProcessor
from .reports import parse_report as parse_report
from .volumes import (
    CTVolumeProcessor as CTVolumeProcessor,
    Volume as Volume,
    load_mask as load_mask,
    load_volume as load_volume,
)

__version__: str
