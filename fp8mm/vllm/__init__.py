"""The vLLM plug-in, which `--additional-config '{"fp8mm": true}'` turns on."""

import logging

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point, before it has read any option."""
    try:
        from fp8mm.vllm import _hooks

        _hooks.install()
    except Exception as error:
        # The option cannot be read without the hooks, and those who did not ask for fp8mm must still be served.
        logging.getLogger("vllm.fp8mm").error(
            "fp8mm cannot attach to this vLLM, whose extension points have moved: %r. Its option may do nothing.", error
        )
