from ctvlp.evaluation.modules import base


class Crg(base.ReportModule):
    """The CRG score of the `findings` that a `labeller` reads in generated reports."""
