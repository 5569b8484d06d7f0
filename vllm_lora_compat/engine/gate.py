"""Decides which patches an engine gets, from its version and from probing each target."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from vllm_lora_compat.engine import releases
from vllm_lora_compat.engine.patching import Patch


@dataclass
class Decision:
    chosen: list[Patch] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by the patch's name
    warning: str = ""
    failure: str = ""  # why the plugin stays off


def decide(version: str, table: Sequence[Patch], disabled: Collection[str] = ()) -> Decision:
    release = releases.release_of(version)
    by_number = release is not None and releases.OLDEST <= release <= releases.NEWEST
    # A build whose number is wrong lacks some target that the number promises.
    promised = (patch for patch in table if release and release in patch.releases and not patch.is_optional)
    by_number = by_number and not any(patch.missing() for patch in promised)
    decision = Decision()
    for patch in table:
        if patch.name in disabled:
            decision.skipped[patch.name] = "disabled by a setting"
        elif release and by_number and release not in patch.releases:
            decision.skipped[patch.name] = f"only for {patch.releases}"
        elif missing := patch.missing():
            decision.skipped[patch.name] = f"this engine has no {missing[0]}"
        elif not patch.is_needed():
            decision.skipped[patch.name] = "this installation does not have the fault"
        else:
            decision.chosen.append(patch)
    if not by_number:
        decision.warning = (
            f"{version} is not a release that this plugin knows, so patches were chosen by probing"
        )
    done = {patch.duty or patch.name for patch in decision.chosen}
    for patch in [*table[:1], *decision.chosen]:
        for duty in (d for d in patch.needs if d not in done):
            reasons = [f"{p.name}: {decision.skipped[p.name]}" for p in table if duty in (p.duty, p.name)]
            decision.failure = f"{patch.name} cannot work without {duty} ({'; '.join(reasons)})"
    if decision.failure:
        decision.chosen = []
    return decision
