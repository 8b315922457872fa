"""Making models loadable by name."""

from ctvlp.hub.local import publish_locally

__all__ = ["publish_locally"]
