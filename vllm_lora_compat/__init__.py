"""Serve each LoRA adapter on vLLM as PEFT does, or refuse it with the cause and the remedy."""

from vllm_lora_compat.refusal import AdapterRefused

__all__ = ["AdapterRefused", "__version__", "register", "register_aphrodite"]
__version__ = "0.2.0"


def register() -> None:
    """The `vllm.general_plugins` entry point. Safe to call more than once."""
    # vLLM carries on without a plugin whose import fails, so nothing heavy is imported above.
    from vllm_lora_compat.engine.activation import activate

    activate()


def register_aphrodite() -> None:
    """The `aphrodite.general_plugins` entry point."""
    from vllm_lora_compat.engine.activation import activate_aphrodite

    activate_aphrodite()
