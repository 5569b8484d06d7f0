"""Decides which patches an engine gets, from its version and from looking for each patch's symbols."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from vllm_lora_compat.engine.compat.patching.patch import Patch
from vllm_lora_compat.engine.compat.releases import NEWEST, OLDEST, release_of
from vllm_lora_compat.engine.compat.symbol import Home

_NAMED = 3  # missing symbols, in one message


@dataclass
class Decision:
    chosen: list[Patch] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by the patch's name
    warning: str = ""  # about the version
    losses: list[str] = field(default_factory=list)  # what the plugin does without, though it stays on
    dropped: set[str] = field(default_factory=set)  # the patches among those losses
    failure: str = ""  # why the plugin stays off


def decide(version: str, table: Sequence[Patch], disabled: Collection[str] = ()) -> Decision:
    like, by_number = _releases_like(version, table)
    decision = Decision()
    for patch in table:
        is_expected = all(release in patch.releases for release in like)
        if patch.name in disabled:
            decision.skipped[patch.name] = "disabled by a setting"
        elif not is_expected and (by_number or like == [NEWEST]):  # a later release has the newest's fixes
            decision.skipped[patch.name] = f"only for {patch.releases}"
        elif missing := patch.missing(like):
            decision.skipped[patch.name] = why = _lacks(missing)
            decision.losses += [f"Patch {patch.name} is off: {why}."] * is_expected
            decision.dropped.update([patch.name] * is_expected)
        elif not patch.is_needed():
            decision.skipped[patch.name] = "this installation does not have the fault"
        else:
            decision.chosen.append(patch)
    if not by_number:
        decision.warning = (
            f"{version} is not a release that this plugin knows, so patches were chosen by probing"
        )
        for patch in decision.chosen:
            if missing := patch.missing(like, optional=True):
                decision.losses.append(f"Patch {patch.name} may overlook a feature: {_lacks(missing)}.")
    if failure := _unmet_need(decision, table):
        decision.failure, decision.chosen = failure, []
    return decision


def _lacks(missing: list[str]) -> str:
    more = f" and {len(missing) - _NAMED} more" * (len(missing) > _NAMED)
    return f"this engine has no {', '.join(missing[:_NAMED])}{more}"


def _unmet_need(decision: Decision, table: Sequence[Patch]) -> str:
    done = {patch.duty or patch.name for patch in decision.chosen}
    for patch in [*table[:1], *decision.chosen]:
        for duty in (duty for duty in patch.needs if duty not in done):
            if duty == patch.name:
                return f"{patch.name} cannot work ({decision.skipped[duty]})"
            reasons = [f"{p.name}: {decision.skipped[p.name]}" for p in table if duty in (p.duty, p.name)]
            return f"{patch.name} cannot work without {duty} ({'; '.join(reasons)})"
    return ""


def _releases_like(version: str, table: Sequence[Patch]) -> tuple[list[Version], bool]:
    """The known releases whose common symbols this engine must have, and whether it is the first of them."""
    release = release_of(version)
    if release is not None and not OLDEST <= release <= NEWEST:
        release = None
    if release and not any(patch.missing([release]) for patch in table if release in patch.releases):
        return [release], True
    homes = {home for patch in table for symbol in patch.symbols() for home in symbol.homes}
    found = {home for home in homes if home.is_current()}
    # A number is wrong if the engine has what that release did not. Otherwise something was removed.
    claimed = release or (NEWEST if _is_after_newest(version) else None)
    if claimed and all(claimed in home.releases for home in found):
        return [claimed], release is not None
    return _closest(homes, found), False


def _is_after_newest(version: str) -> bool:
    try:
        return Version(version) > NEWEST
    except InvalidVersion:
        return False


def _closest(homes: set[Home], found: set[Home]) -> list[Version]:
    """The release that fits best, then its neighbours: a source build lies between two."""
    ends = {Version(end) for home in homes for end in (home.releases.first, home.releases.last) if end}
    known = sorted(ends | {NEWEST}, reverse=True)
    best = min(known, key=lambda release: sum((release in h.releases) != (h in found) for h in homes))
    index = known.index(best)
    return list(dict.fromkeys([best, *known[max(index - 1, 0) : index + 2]]))
