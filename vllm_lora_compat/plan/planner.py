"""From an adapter and a served model to the changes that each module needs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from vllm_lora_compat.adapter.changes import Change, Feature, ReplacedRows, Vocabulary
from vllm_lora_compat.adapter.saved import Adapter, SavedModule
from vllm_lora_compat.plan import experts, linear, tables, vocabulary, whole
from vllm_lora_compat.plan.description import Kind, ModelDescription, ServedModel, Site
from vllm_lora_compat.plan.job import Job
from vllm_lora_compat.plan.placing import Placement, place
from vllm_lora_compat.refusal import AdapterRefused, Findings

Needs = dict[tuple[str, Feature], int]  # by host and feature: a rank, a number of rows or of labels

_CONVERTERS: dict[Kind, Callable[[Job, Site, SavedModule], list[Change]]] = {
    Kind.EMBEDDING: tables.table_changes,
    Kind.HEAD: tables.table_changes,
    Kind.NORM: whole.norm_changes,
    Kind.CLASSIFIER: whole.classifier_changes,
    Kind.DIGITS: whole.digit_changes,
    Kind.OTHER: whole.other_changes,
}


@dataclass
class Plan:
    vocabulary: int
    changes: dict[str, list[Change]] = field(default_factory=dict)  # by host
    elsewhere: int = 0

    def needs(self) -> Needs:
        return {
            (host, change.feature): change.size for host, found in self.changes.items() for change in found
        }

    def answers_with_digit(self, model: ModelDescription) -> bool:
        return any(model.hosts[host].kind is Kind.DIGITS for host in self.changes)

    def summary(self, model: ModelDescription) -> str:
        counts: dict[Feature, Counter[str]] = {}
        for host, feature in self.needs():
            counts.setdefault(feature, Counter())[model.hosts[host].kind.value] += 1
        parts = [
            f"{feature.value} ({', '.join(f'{n} {kind}' + 's' * (n > 1) for kind, n in kinds.items())})"
            for feature, kinds in counts.items()
        ]
        return ", ".join(parts) or "no change to this worker's modules"


def make_plan(adapter: Adapter, served: ServedModel, findings: Findings) -> Plan:
    """A module that cannot be served is left out and recorded in `findings`. Worse faults are raised."""
    job, model = Job(adapter.config, served, findings), served.description
    placement = place(job, adapter)
    plan = Plan(_settle_tables(job, placement), elsewhere=placement.elsewhere)
    for name, members in placement.modules.items():
        host = model.hosts[name]
        if host.kind is Kind.LINEAR:
            fitted = []
            for site, saved in members:
                with _recording(findings, saved.name):
                    fitted += linear.members_of(job, site, saved)
            plan.changes[name] = linear.combine(host, fitted)
        for site, saved in members if host.kind is not Kind.LINEAR else ():
            with _recording(findings, saved.name):
                plan.changes[name] = _CONVERTERS[host.kind](job, site, saved)
    blocks = [(model.hosts[name], module) for name, found in placement.experts.items() for module in found]
    swapped = experts.has_swapped_axes(job, blocks)
    for name, modules in placement.experts.items():
        with _recording(findings, modules[0].block):
            plan.changes[name] = experts.expert_changes(job, model.hosts[name], modules, swapped)
    if plan.vocabulary != model.vocabulary and (head := model.table(Kind.HEAD)):
        plan.changes.setdefault(head.name, []).append(Vocabulary(plan.vocabulary))
    plan.changes = {name: changes for name, changes in plan.changes.items() if changes}
    vocabulary.check_added_tokens(job, adapter.added_tokens, _trained_tokens(plan, model))
    return plan


def _settle_tables(job: Job, placement: Placement) -> int:
    """Follows the tie between the embedding and the head, and returns the adapter's vocabulary."""
    model = job.served.description
    hosts = [host for kind in (Kind.EMBEDDING, Kind.HEAD) if (host := model.table(kind))]
    if not any(host.name in placement.modules for host in hosts):
        return model.vocabulary
    saved = [next((s for _, s in placement.modules.get(h.name, [])), SavedModule(h.name)) for h in hosts]
    if model.is_tied and len(saved) == 2:
        saved = list(tables.share_tied(job, *saved))
    for host, table in zip(hosts, saved, strict=True):
        placement.modules[host.name] = [(model.sites[host.name], table)]
    return vocabulary.vocabulary_of(model, saved, hosts[0].shape[0])


def _trained_tokens(plan: Plan, model: ModelDescription) -> Iterator[int]:
    for name, changes in plan.changes.items():
        for change in changes:
            if model.hosts[name].is_token_table and isinstance(change, ReplacedRows):
                yield from change.ids.tolist()


@contextmanager
def _recording(findings: Findings, module: str) -> Iterator[None]:
    try:
        yield
    except AdapterRefused as refusal:
        findings.fault(module, refusal)
