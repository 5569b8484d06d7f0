"""The one room policy. The server, audit mode and `check` all take these steps, in this order.

1. `wishes_for`: what the settings ask for.
2. `survey`: what must be decided before the model is built.
3. `allot`: what each module should have room for.
4. `make_room`: what it really gets, from the engine's layers and ours.
5. `judge`: whether an adapter fits.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.adapter.saved import Adapter
from vllm_lora_compat.mappers.towers import is_in_tower
from vllm_lora_compat.plan import merging
from vllm_lora_compat.plan.capacity.room import (
    ADDED_TOKENS,
    ALL,
    DEFAULT_RANK,
    DEFAULTS,
    NEED_TOWER_ROUTING,
    NONE,
    RANK_FOR_ALL,
    RANKS,
    RESERVATIONS,
    TOKEN_ROWS,
    Room,
    features_of,
    fit_to_room,
    largest,
    raised_rank,
    reserved,
)
from vllm_lora_compat.plan.convert.deriving import Derivations, Exchange
from vllm_lora_compat.plan.convert.planner import Needs, Plan, make_plan, sketch
from vllm_lora_compat.plan.convert.vocabulary import table_length
from vllm_lora_compat.plan.description import Kind, ModelDescription, Region, ServedModel, ServedModule
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings

Reader = Callable[[str, Findings], Adapter]  # from a folder or a Hub id
# The order in which a module's slot layers apply.
_ORDER = (
    *(Feature.ROWS, Feature.LOW_RANK, Feature.SCALE_SHIFT),
    *(Feature.VOCABULARY, Feature.WEIGHT, Feature.INPUT_SCALE),
)
_NOT_A_TARGET = AdapterRefused(
    Code.UNSUPPORTED_LAYER,
    "is not a LoRA target here",
    f"Add it to --lora-target-modules, or set {settings.MODE}=partial to serve the rest.",
)


@dataclass(frozen=True)
class Wishes:
    reservations: tuple[str, ...] = DEFAULTS
    samples: tuple[str, ...] = ()  # adapters to make room for
    unsure: tuple[str, ...] = ()  # the samples that may be misspelt reservations
    may_raise_rank: bool = False
    rank: int = 0  # to raise it to, whatever the samples need

    @property
    def is_exact(self) -> bool:
        """Only what the samples need is reserved."""
        return bool(self.samples) and not self.reservations


def wishes_for(
    static: Sequence[str], loads_at_run_time: bool, rank: int, others: Iterable[str] = ()
) -> Wishes:
    """`static` are the paths in --lora-modules, and `others` those that other flags name."""
    known = (*RESERVATIONS, NONE, ALL)
    items = [item.lower() if item.lower() in known else item for item in settings.reserve()]
    items += RESERVATIONS if ALL in items else ()
    is_closed = bool(static) and not loads_at_run_time
    defaults = () if is_closed or NONE in items else DEFAULTS
    names = dict.fromkeys([*defaults, *(item for item in items if item in RESERVATIONS)])
    paths = [item for item in items if item not in known]
    samples = dict.fromkeys([*static, *paths, *others])
    unsure = (path for path in paths if path not in static)
    return Wishes(
        tuple(names), tuple(samples), tuple(unsure), rank == DEFAULT_RANK, RANK_FOR_ALL * (ALL in items)
    )


@dataclass(frozen=True)
class Outlook:
    wants_towers: bool = False
    tokens: int = 0  # the length of the longest table among the samples
    spare_tokens: int = 0  # beyond the base model's

    def vocabulary(self, base: int, may_grow: bool) -> int:
        """A draft model or sharded sampling would keep the base's, so the adapter is refused as it loads."""
        return max(base + self.spare_tokens, self.tokens) if may_grow else base


def survey(wishes: Wishes, read: Reader) -> Outlook:
    """By names alone, as there is no model yet. Raises ValueError for a reservation that means nothing."""
    wants_towers, tokens = not NEED_TOWER_ROUTING.isdisjoint(wishes.reservations), 0
    spare = TOKEN_ROWS * (ADDED_TOKENS in wishes.reservations)
    for path in wishes.samples:
        try:
            adapter = read(path, Findings())
        except AdapterRefused as refusal:
            if path in wishes.unsure:
                raise ValueError(
                    f"{settings.RESERVE} lists {path!r}, which is not one of {', '.join(RESERVATIONS)}, "
                    f"{ALL}, {NONE}, and not a sound adapter: {refusal.cause}."
                ) from None
            continue  # it is refused when it loads
        wants_towers |= any(map(is_in_tower, adapter.changed_names))
        tokens = max(tokens, table_length(adapter))
        spare = max(spare, 0 if adapter.virtual_tokens is None else len(adapter.virtual_tokens))
    return Outlook(wants_towers, tokens, spare)


@dataclass(frozen=True)
class Limits:
    """The engine's own, as its flags and its release set them."""

    rank: int = DEFAULT_RANK
    allowed_ranks: tuple[int, ...] = RANKS
    labels: int = 0  # --max-lora-cls-labels, which no reservation overrides
    expert_rank: int = 0  # --max-expert-lora-rank, likewise


@dataclass
class Allotment:
    limits: Limits
    rank: int  # for --max-lora-rank
    needs: Needs
    labels: int = 0  # for --max-lora-cls-labels, where the engine's own head needs more
    unmet: dict[str, AdapterRefused] = field(default_factory=dict)  # by the path of a sample


def allot(
    wishes: Wishes, limits: Limits, served: ServedModel, read: Reader, exchange: Exchange | None = None
) -> Allotment:
    """One sample's fault is that sample's alone."""
    model, unmet = served.description, {}
    sampled: Needs = {}
    for path in wishes.samples:
        findings = Findings()
        try:
            merging.merge(adapter := read(path, findings), served, findings, Derivations())
            plan = sketch(adapter, served, findings, Derivations(path, exchange))
            sampled = largest([sampled, plan.needs()])
            refusal = findings.refusal()
        except AdapterRefused as error:
            refusal = error.copy()
        if refusal:
            unmet[path] = refusal
    rank = limits.rank
    if wishes.may_raise_rank:
        rank = raised_rank(max(rank, wishes.rank), sampled, limits.allowed_ranks)
    needs = largest([sampled, reserved(wishes.reservations, model, rank)])
    allotment = Allotment(limits, rank, needs, unmet=unmet)
    if mask := _mask_of(model):
        needs[mask] = 1
    for module in (module for module in model.modules.values() if module.kind is Kind.CLASSIFIER):
        key = (module.name, Feature.WEIGHT)
        if limits.labels:
            needs[key] = limits.labels
        elif key in needs and module.region is not Region.POOLER:
            allotment.labels = needs[key] = max(needs[key], module.shape[0])
    return allotment


def _mask_of(model: ModelDescription) -> tuple[str, Feature] | None:
    """Where tables were made longer, the base model must not emit the added tokens."""
    head = model.table(Kind.HEAD)
    return (head.name, Feature.VOCABULARY) if head and head.shape[0] > model.vocabulary else None


class Layers(Protocol):
    """What an engine, or an outline of one, can put on the model."""

    @property
    def ranks(self) -> Mapping[str, int]:
        """Of the engine's own LoRA layers, by module."""

    def is_target(self, module: ServedModule) -> bool: ...

    def takes_only_the_engines(self, module: ServedModule) -> bool:
        """No slot layer could stand in for the engine's layer, so no reservation would help."""

    def check(self, module: ServedModule, feature: Feature) -> None:
        """Raises the refusal that `build` would, so that no adapter is told of a restart that cannot help."""

    def build(self, module: ServedModule, feature: Feature, size: int) -> None:
        """Puts a slot layer on, or raises the refusal that says why not."""


def make_room(allotment: Allotment, model: ModelDescription, layers: Layers) -> Room:
    limits, needs = allotment.limits, dict(allotment.needs)
    sizes = {(module, Feature.LOW_RANK): rank for module, rank in layers.ranks.items()}
    room = Room(
        sizes, {}, allotment.rank, limits.allowed_ranks, bool(limits.labels), bool(limits.expert_rank)
    )
    for module in (module for module in model.modules.values() if module.is_local and not module.obstacle):
        if not layers.is_target(module):
            room.obstacles[module.name, Feature.LOW_RANK] = _NOT_A_TARGET
        elif layers.takes_only_the_engines(module):
            needs.setdefault((module.name, Feature.LOW_RANK), 1)
        possible = features_of(module)
        for feature in _ORDER:
            key = (module.name, feature)
            if key in sizes or key in room.obstacles:
                continue
            try:
                if key in needs:
                    size = min(needs[key], room.rank) if feature is Feature.LOW_RANK else needs[key]
                    layers.build(module, feature, size)
                    sizes[key] = size
                elif feature in possible:
                    layers.check(module, feature)
            except AdapterRefused as obstacle:
                room.obstacles[key] = obstacle.copy()
    if (mask := _mask_of(model)) and mask in room.obstacles:
        raise room.obstacles[mask].copy()
    return room


def judge(
    adapter: Adapter,
    served: ServedModel,
    room: Room,
    findings: Findings,
    derivations: Derivations | None = None,
) -> Plan:
    """The part of the adapter that can be served. `findings` has a refusal if that is not all of it."""

    def fit(plan: Plan, found: Findings) -> None:
        fit_to_room(plan, served.description, room, found)

    merging.merge(adapter, served, findings, derivations or Derivations(), room.sizes)
    return make_plan(adapter, served, findings, derivations, fit)
