"""Settles whose rows each module sees, from what the probe saw. What it did not show is refused."""

from vllm_lora_compat.engine.worker.model import norms, obstacles
from vllm_lora_compat.engine.worker.model.calls import Rows
from vllm_lora_compat.engine.worker.model.describe import LiveModel
from vllm_lora_compat.engine.worker.model.probe import Observed
from vllm_lora_compat.plan.description import Host, Kind, Region

_IN_ENCODER = (Region.TOWER, Region.CONNECTOR)
_NOT_CALLED = obstacles.unsupported("the model does not call this layer where an adapter can reach it")
_OTHER_ROWS = obstacles.unsupported("this layer's rows cannot be matched to the requests in a batch")


def settle(live: LiveModel, observed: Observed | None) -> set[str]:
    """Returns the hosts whose rows are not the flat list of tokens that the engine's layers assume."""
    routing, hosts = live.routing, live.description.hosts
    routing.expects_probe = False
    if observed is None:
        for host in hosts.values():
            if host.obstacle in (None, obstacles.TOWERS_OFF):
                host.obstacle = routing.obstacle(host.name, host.region)
        return set()
    if observed.in_encoder is not None:
        routing.own_encoders()
    watched = []
    for host in map(hosts.__getitem__, observed.watched):
        if host.name in observed.on_any_stage - observed.called:
            _leave_to_another_stage(live, host)
            continue
        watched.append(host.name)
        # Latent attention works with this layer only when it has a cache.
        if not live.deployment.absorbs(host.name):
            _settle_one(live, host, observed)
    return {
        name
        for name in watched
        if hosts[name].obstacle is _OTHER_ROWS
        or (name in observed.on_many_axes and hosts[name].kind is Kind.LINEAR)
        or (observed.in_encoder is not None and hosts[name].region is not Region.LANGUAGE)
    }


def _leave_to_another_stage(live: LiveModel, host: Host) -> None:
    """Many models build the embedding, the last norm or a tower on every stage, and run it on one."""
    model = live.description
    if host.is_token_table:  # every stage plans both tables
        return
    del model.hosts[host.name]
    for name in [name for name, site in model.sites.items() if site.host is host]:
        del model.sites[name]
        model.absent[name] = ""


def _settle_one(live: LiveModel, host: Host, observed: Observed) -> None:
    is_in_encoder = host.name in (observed.in_encoder or ())
    if host.name in observed.in_step:
        host.region = Region.LANGUAGE
        is_towers = host.obstacle in (obstacles.TOWERS_OFF, obstacles.GRAPHED_ENCODERS)
        host.obstacle = None if is_towers else host.obstacle
        rows = _usable_rows(live, host, observed.in_step[host.name])
        # Only our layers follow an encoder into the language model, and only they go on an embedding.
        if rows is None or (is_in_encoder and host.kind is Kind.LINEAR) or host.name in observed.on_encoded:
            host.obstacle = host.obstacle or _OTHER_ROWS
        else:
            live.rows_per_token[host.name] = rows
    elif is_in_encoder or host.name in observed.on_encoded:
        if not is_in_encoder:
            host.region = Region.CROSS_ATTENTION
        elif host.region not in _IN_ENCODER:
            host.region = Region.TOWER
        live.rows_per_token[host.name] = 1  # all of a call's rows have one slot
    else:
        host.obstacle = host.obstacle or _NOT_CALLED


def _usable_rows(live: LiveModel, host: Host, rows: Rows | None) -> int | None:
    if rows is None or (rows.per_token > 1 and host.kind is not Kind.NORM):
        return None
    # The layers around a norm over heads show that its rows go token by token.
    is_known = rows.is_order_known or norms.rows_per_token(live, host) == rows.per_token
    return rows.per_token if is_known else None
