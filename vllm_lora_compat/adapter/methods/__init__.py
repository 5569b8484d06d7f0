"""What the tensors of each PEFT method mean, a file for each."""

from collections.abc import Callable, Mapping

from torch import Tensor

from vllm_lora_compat.adapter.config import values_of
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import KeyCleaner
from vllm_lora_compat.adapter.methods import lora
from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code, Findings, printable

# Called only once the config has passed, so that a refusal does not wait for a large file.
Tensors = Callable[[], Mapping[str, Tensor]]
Method = Callable[[Mapping[str, object], Tensors, KeyCleaner, Findings], Adapter]

# By `peft_type`.
METHODS: dict[str, Method] = {
    "LORA": lora.read,
}


def read_adapter(raw_config: object, tensors: Tensors, clean: KeyCleaner, findings: Findings) -> Adapter:
    values = values_of(raw_config)
    name = str(values.get("peft_type", "LORA"))
    if (method := METHODS.get(name.upper())) is None:
        cause = f"its peft_type is {printable(name)}, and only {', '.join(METHODS)} can be served"
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, cause, f"{MERGE}, if the method can be merged.")
    return method(values, tensors, clean, findings)
