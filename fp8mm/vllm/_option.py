"""Reads the option, and explains a vLLM that has changed."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import vllm

import fp8mm

TESTED_RELEASES = "0.26 and 0.36"
LOG = logging.getLogger("vllm.fp8mm")  # vLLM shows only the loggers below its own.


def has_option(config: Any) -> bool:
    option = config.additional_config.get("fp8mm", False) if isinstance(config.additional_config, dict) else False
    if not isinstance(option, bool):
        raise ValueError(f'"fp8mm" is {option!r} in additional_config; it must be true or false.')
    return option


def changed_vllm(detail: object) -> RuntimeError:
    return RuntimeError(
        f"fp8mm {fp8mm.__version__} does not work with vLLM {vllm.__version__}, whose extension points have moved: "
        f'{detail}. It is tested with vLLM {TESTED_RELEASES}. Upgrade fp8mm, or take "fp8mm" out of additional_config.'
    )


@contextlib.contextmanager
def relying_on_vllm() -> Iterator[None]:
    """Surrounds code that names vLLM's classes and attributes."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise changed_vllm(error) from error
