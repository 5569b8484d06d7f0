"""Several adapters at once: in PEFT, and in an offline engine's process."""

import warnings

import peft

import vllm_lora_compat
from tests.support import in_engine


def oracle(weighted):
    names = [f"part{index}" for index in range(len(weighted))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.PeftModel.from_pretrained(weighted[0][0].untuned(), weighted[0][0].as_saved, names[0])
        for name, (adapter, _) in zip(names[1:], weighted[1:], strict=True):
            model.load_adapter(adapter.as_saved, name)
        model.base_model.set_adapter(names)
    for layer in (each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
        for name, (_, weight) in zip(names, weighted, strict=True):
            layer.set_scale(name, weight)
    return model.eval()


def request(weighted):
    mix = vllm_lora_compat.mix({in_engine.lora_request(each): weight for each, weight in weighted})
    return mix.lora_name, mix.lora_int_id, mix.lora_path


def status():
    return vllm_lora_compat.adapter_status(in_engine.llm)
