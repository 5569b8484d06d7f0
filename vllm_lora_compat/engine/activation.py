"""Switches the plugin on and off in this process."""

from vllm_lora_compat import settings
from vllm_lora_compat.engine import package, startup
from vllm_lora_compat.engine.gate import decide
from vllm_lora_compat.engine.patching import Applied
from vllm_lora_compat.engine.table import AUDIT_PATCHES, PATCHES

_applied: Applied | None = None
_tried = False


def activate() -> None:
    global _applied, _tried
    if _tried:
        return
    _tried = True
    _register_settings()
    disabled = settings.disabled()
    if "all" in disabled:
        package.logger.info("vllm-lora-compat is off: %s is all.", settings.DISABLE)
        return
    if unknown := sorted(set(disabled) - {patch.name for patch in PATCHES}):
        package.logger.warning("%s names no known patch: %s.", settings.DISABLE, ", ".join(unknown))
    try:
        decision = decide(package.vllm_version(), AUDIT_PATCHES if settings.is_audit() else PATCHES, disabled)
        failure = decision.failure
        _applied = Applied(decision.chosen)
    except Exception as error:  # an engine that cannot be patched must still start
        failure = repr(error)
    if failure:
        message = f"vllm-lora-compat is off, and adapters load as on stock {package.title()}: {failure}."
        if settings.required():
            raise SystemExit(f"{message} Stopping, because {settings.REQUIRE} is set.")  # 0.6 swallows errors
        package.logger.warning(message)
        return
    startup.on_activation(decision)


def activate_aphrodite() -> None:
    package.use_aphrodite()
    activate()


def deactivate() -> None:
    """Takes every patch off. Engines that are already built keep their slot layers."""
    global _applied, _tried
    if _applied:
        _applied.undo()
    _applied, _tried = None, False


def _register_settings() -> None:
    # The engine warns of VLLM_* variables that it does not know, and copies known ones to Ray workers.
    known = package.find(".envs:environment_variables")
    for name in settings.NAMES if known is not None else ():
        known.setdefault(name, lambda name=name: settings.text(name))
