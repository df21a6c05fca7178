"""The vLLM plug-in, which `--additional-config '{"fp8mm": true}'` turns on."""

from typing import Any

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point, before it has read any option."""
    try:
        from fp8mm.vllm import _hooks

        _hooks.install()
    except Exception as error:
        _refuse_the_option(error)


def _refuse_the_option(error: Exception) -> None:
    """Those who did not ask for fp8mm must still be served, so the error waits for a configuration that asks."""
    from vllm.config import VllmConfig

    from fp8mm.vllm._option import changed_vllm, has_option

    stock = VllmConfig.__post_init__

    def check(config: Any) -> None:
        if has_option(config):
            raise changed_vllm(repr(error)) from error
        stock(config)

    VllmConfig.__post_init__ = check
