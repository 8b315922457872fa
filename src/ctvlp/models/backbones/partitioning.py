from collections.abc import Iterator
from contextlib import contextmanager

from transformers.integrations import deepspeed


@contextmanager
def zero3_disabled() -> Iterator[None]:
    """Build models whole. Once ZeRO-3 is configured their parameters would be empty, and loading would copy nothing.

    DeepSpeed splits them when training starts.
    """
    held, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = held
