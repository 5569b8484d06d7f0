"""One pair of factors for a layer whose parts were trained apart."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from vllm_lora_compat.adapter.formats.split_projections import Split, splits_in
from vllm_lora_compat.adapter.saved import SavedModule
from vllm_lora_compat.plan.convert.job import Job
from vllm_lora_compat.plan.convert.variants import checked_scale
from vllm_lora_compat.plan.description import TargetModule
from vllm_lora_compat.plan.resolve.names import WRONG_BASE, Absent, Found, Resolver
from vllm_lora_compat.refusal import AdapterRefused, Code


def with_splits_joined(job: Job, resolver: Resolver, modules: list[SavedModule]) -> list[SavedModule]:
    wholes, parts = [], set[str]()
    for split in () if job.config.residual_init else splits_in(modules):
        if isinstance(_find(resolver, split.parts[0].name), Found):
            continue  # this model holds them apart too
        whole, output = _find(resolver, split.name), _find(resolver, split.output_layer)
        if isinstance(whole, Absent):
            wholes.append(replace(split.parts[0], name=split.name))  # it is only counted
        elif whole and isinstance(output, Found):
            try:
                wholes.append(_joined(job, split, whole.target, output.target))
                job.findings.note("joined factors that were saved for the parts of one layer", split.name)
            except AdapterRefused as refusal:
                job.findings.fault(split.name, refusal)
        else:
            continue
        parts.update(part.name for part in split.parts)
    return [module for module in modules if module.name not in parts] + wholes


def _joined(job: Job, split: Split, whole: TargetModule, output: TargetModule) -> SavedModule:
    pairs = [(p.name, p.a, p.b) for p in split.parts if p.a is not None and p.b is not None]
    whole = whole if split.has_more_rows else whole.sized(sum(len(b) for _, _, b in pairs))
    rows, inputs = whole.shape[0], whole.shape[-1]
    saved = [[len(b), a.shape[1]] for _, a, b in pairs]
    served = [[each, inputs] for each in split.rows_of_parts(rows, output.shape[-1])]
    if saved != served:
        cause = f"its parts are for weights of {saved}, and the served model's are {served}"
        raise AdapterRefused(Code.WRONG_SHAPE, cause, WRONG_BASE)
    b = torch.block_diag(*(b.float() * checked_scale(job, name, len(a)) for name, a, b in pairs))
    a, b = torch.cat([a.float() for _, a, _ in pairs]), pad(b, (0, 0, 0, max(rows - len(b), 0)))
    return SavedModule(split.name, a, b, is_scaled=True, parts=tuple(name for name, _, _ in pairs))


def _find(resolver: Resolver, name: str) -> Found | Absent | None:
    try:
        return resolver.resolve(name)
    except AdapterRefused:
        return None
