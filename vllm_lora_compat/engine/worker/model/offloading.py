"""Finds a layer's own weight where the engine keeps it on the host, and prefetches it for each step."""

from torch import Tensor

from vllm_lora_compat.engine.compat import symbols


def own_values(tensor: Tensor) -> Tensor | None:
    """Prefetched layers take turns in one device buffer. None if this one's host copy cannot be found."""
    get_offloader = symbols.GET_OFFLOADER.get()
    if not get_offloader or not symbols.OFFLOADED_MODULES.name_on(offloader := get_offloader()):
        return tensor
    try:
        modules = offloader.module_offloaders
        weights = (each for module in modules for each in module._param_offloaders.values())
        # Until it has a buffer, the parameter itself is the host's copy.
        prefetched = (each for each in weights if each._gpu_buffer is not None)
        return next((each._cpu_storage for each in prefetched if each._param is tensor), tensor)
    except AttributeError:
        return None
