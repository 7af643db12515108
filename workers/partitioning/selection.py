"""Chooses the clusters of one block.

It groups the candidates, drops those that would not compile in their group, and groups the rest again, until none is
dropped. Groups that are too small are left out only then, and the others are not grouped again without them.
"""

from collections.abc import Mapping, Sequence

from workers.compiler.frontend.tiers import Policy
from workers.partitioning.clustering import Group, find_groups
from workers.partitioning.constraints import explain, shape_providers, unmet_needs
from workers.partitioning.graph import Node
from workers.partitioning.screening import Exclusion, screen
from workers.partitioning.verification import Verifier
from workers.spec.messages import Partitioning


def select(
    nodes: Sequence[Node], settings: Partitioning, verifier: Verifier
) -> tuple[list[list[Node]], dict[Node, Exclusion]]:
    """Return the members of each cluster, and the reason why each other node is in none."""
    policies, excluded = screen(nodes, settings.tier)
    smallest = settings.min_cluster_size

    def exclude(dropped: Mapping[Node, Exclusion]) -> bool:
        """Remove ops from the candidates, which are the keys of `policies`, and say whether there were any."""
        excluded.update(dropped)
        for node in dropped:
            del policies[node]
        return bool(dropped)

    while True:
        # First drop the ops whose needs would be unmet even if all the candidates formed one cluster.
        exclude({node: explain(node, unmet) for node, unmet in unmet_needs(policies, policies).items()})
        groups = find_groups(nodes, policies, shape_providers(policies), smallest, settings.max_cluster_size)
        group_of = {node: group for group in groups for node in group.members}
        if exclude(_cut_off_from_providers(groups, group_of, policies)):
            continue
        clusters = [group.members for group in groups if len(group.members) >= smallest]
        refused = {node: why for members in clusters for node, why in verifier.refused(members, policies).items()}
        if not exclude(refused):
            break
    for group in groups:
        if len(group.members) < smallest:
            excluded |= dict.fromkeys(group.members, _too_small(group, group_of, smallest))
    return clusters, excluded


def _cut_off_from_providers(
    groups: Sequence[Group], group_of: Mapping[Node, Group], policies: Mapping[Node, Policy]
) -> dict[Node, Exclusion]:
    """Return the ops that need a rank, a shape or a value which only an op of another group could supply."""
    cut_off: dict[Node, Exclusion] = {}
    for group in groups:
        for node, unmet in unmet_needs(group.members, policies).items():
            cut_off[node] = why = explain(node, unmet)
            # This is the group that produces the missing fact, or this same group if no candidate does.
            other = group_of.get(unmet.cause.tensor.producer or node, group)
            if group.would_form_cycle_with(other):
                cut_off[node] = Exclusion("cycle", f"{why.message}; one cluster for both would form a cycle")
            elif other is not group:
                cut_off[node] = Exclusion(why.reason, f"{why.message}, in another cluster")
    return cut_off


def _too_small(group: Group, group_of: Mapping[Node, Group], smallest: int) -> Exclusion:
    """Explain why a group is too small to become a cluster."""
    message = f"would be in a cluster of {len(group.members)}, and the smallest allowed is {smallest}"
    neighbours = (
        group_of[each] for node in group.members for each in (*node.predecessors, *node.successors) if each in group_of
    )
    if any(map(group.would_form_cycle_with, neighbours)):
        return Exclusion("cycle", f"{message}; joining its neighbour's would form a cycle")
    return Exclusion("small", message)
