"""Chooses a block's clusters: groups the candidates, and again without those that turn out not to compile."""

from collections.abc import Mapping, Sequence

from workers.compiler.frontend.tiers import Policy
from workers.partitioning.clustering import Group, find_groups
from workers.partitioning.constraints import explain, informants, unmet_needs
from workers.partitioning.graph import Node
from workers.partitioning.screening import Exclusion, screen
from workers.partitioning.verification import Verifier
from workers.spec.messages import Partitioning


def select(
    nodes: Sequence[Node], settings: Partitioning, verifier: Verifier
) -> tuple[list[list[Node]], dict[Node, Exclusion]]:
    """The clusters, and why each other node is in none."""
    policies, excluded = screen(nodes, settings.tier)
    smallest = settings.min_cluster_size

    def exclude(found: Mapping[Node, Exclusion]) -> bool:
        excluded.update(found)
        for node in found:
            del policies[node]
        return bool(found)

    while True:
        # What would be unknown even in one cluster of all the candidates.
        exclude({node: explain(node, unmet) for node, unmet in unmet_needs(policies, policies).items()})
        groups = find_groups(nodes, policies, informants(policies), smallest, settings.max_cluster_size)
        group_of = {node: group for group in groups for node in group.members}
        if exclude(_cut_off(groups, group_of, policies)):
            continue
        clusters = [group.members for group in groups if len(group.members) >= smallest]
        if not exclude({node: why for each in clusters for node, why in verifier.refused(each, policies).items()}):
            break
    for group in groups:
        if len(group.members) < smallest:
            excluded |= dict.fromkeys(group.members, _too_small(group, group_of, smallest))
    return clusters, excluded


def _cut_off(
    groups: Sequence[Group], group_of: Mapping[Node, Group], policies: Mapping[Node, Policy]
) -> dict[Node, Exclusion]:
    """The ops that need to know what only another cluster could tell them."""
    found: dict[Node, Exclusion] = {}
    for group in groups:
        for node, unmet in unmet_needs(group.members, policies).items():
            found[node] = why = explain(node, unmet)
            other = group_of.get(unmet.cause.tensor.producer or node, group)
            if group.is_parted_by_cycle_from(other):
                found[node] = Exclusion("cycle", f"{why.message}; one cluster for both would form a cycle")
            elif other is not group:
                found[node] = Exclusion(why.reason, f"{why.message}, in another cluster")
    return found


def _too_small(group: Group, group_of: Mapping[Node, Group], smallest: int) -> Exclusion:
    message = f"would be in a cluster of {len(group.members)}, and the smallest allowed is {smallest}"
    neighbours = (group_of[each] for node in group.members for each in (*node.after, *node.before) if each in group_of)
    if any(map(group.is_parted_by_cycle_from, neighbours)):
        return Exclusion("cycle", f"{message}; joining its neighbour's would form a cycle")
    return Exclusion("small", message)
