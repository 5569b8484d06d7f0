"""One adapter for stacked experts, rewritten as other releases of PEFT and transformers save it."""

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def _pairs(tensors, experts):
    """Each stacked pair's module, with A as [expert, rank, in] and B as [expert, out, rank]."""
    for key in (key for key in tensors if key.endswith("lora_A.weight")):
        a, b = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        yield (
            key.removesuffix(".lora_A.weight"),
            a.unflatten(0, (experts, -1)),
            b.unflatten(1, (-1, experts)).permute(2, 0, 1),
        )


def per_expert(adapter, experts):
    """As with transformers 4, where each expert is a module."""

    def split(tensors):
        result = {}
        for module, a, b in _pairs(tensors, experts):
            block = module.removesuffix(".base_layer")
            parts = (
                dict(zip(("gate_proj", "up_proj"), b.chunk(2, 1), strict=True))
                if module != block
                else {"down_proj": b}
            )
            for name, part in parts.items():
                for expert in range(experts):
                    result[f"{block}.{expert}.{name}.lora_A.weight"] = a[expert]
                    result[f"{block}.{expert}.{name}.lora_B.weight"] = part[expert]
        return result

    return adapter.with_tensors(split)


def with_expert_axis(adapter, experts, trainer):
    """As Tinker, NeMo AutoModel or Megatron Bridge keeps them."""

    def rewrite(tensors):
        result = {}
        for module, a, b in _pairs(tensors, experts):
            block = module.removesuffix(".base_layer")
            if trainer == "nemo":
                name = f"{block}.lora_{'down' if module == block else 'gate_and_up'}"
                result |= {f"{name}_A": a.mT, f"{name}_B": b.mT}
            elif trainer == "megatron":
                result |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.permute(1, 2, 0)}
            else:
                parts = {"w2": b} if module == block else dict(zip(("w1", "w3"), b.chunk(2, 1), strict=True))
                for name, part in parts.items():
                    result |= {f"{block}.{name}.lora_A.weight": a, f"{block}.{name}.lora_B.weight": part}
        return result

    return adapter.with_tensors(rewrite)


def swapped_axes(adapter, experts):
    """As with PEFT 0.18, which took the weight's output axis for its input."""

    def swap(tensors):
        result = {}
        for module, a, b in _pairs(tensors, experts):
            result[f"{module}.lora_A.weight"] = b.mT.flatten(0, 1)
            result[f"{module}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)
        return result

    return adapter.with_tensors(swap).with_config(peft_version="0.18.0")
