"""A tenant: the keys that share results, a place in the queue and a share of each stage."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from deployments.scheduling.ticket import PRIORITIES, Priority, Ticket
from models.errors import Refused


@dataclass(frozen=True, eq=False)
class Tenant:
    owner: str  # what its jobs, clips and usage are stored under
    name: str | None = None  # None unless it is in the config's `tenants`
    weight: float = 1
    max_queued: int | None = None
    max_priority: Priority = "normal"
    one_of: int = 1  # how many tenants the service has
    # The owners that its keys, past and present, would have as plain keys. Their results are its own too.
    key_owners: set[str] = field(default_factory=set)

    @property
    def owners(self) -> tuple[str, ...]:
        return self.owner, *sorted(self.key_owners)

    def ticket(self, priority: Priority | None = None) -> Ticket:
        """The ticket of a request that arrives now."""
        allowed = PRIORITIES[: PRIORITIES.index(self.max_priority) + 1]
        if priority and priority not in allowed:
            who = f"the tenant {self.name}" if self.name else "a key that is not in the config's tenants"
            raise Refused(
                f"priority is {priority}, but max_priority is {self.max_priority} for {who}; "
                f"valid: {', '.join(allowed)}",
                "priority",
            )
        return Ticket(self.owner, self.weight, priority or ("normal" if "normal" in allowed else "low"))


EVERYONE = Tenant("", max_priority="high")  # the only tenant of a service that has no keys


class Tenants:
    """Today's tenants, by the owners that their results are stored under."""

    def __init__(self, tenants: Iterable[Tenant]) -> None:
        self.all = list(tenants)
        self._by_owner = {owner: tenant for tenant in self.all for owner in tenant.owners}
        # Jobs whose key or tenant is gone still run, and together they count as one tenant.
        self._former = Tenant("former", one_of=len(self.all))

    def of(self, owner: str) -> Tenant:
        return self._by_owner.get(owner, self._former)

    def adopt(self, retired: Mapping[str, str]) -> None:
        """`retired` maps the owner of a key to the owner of the tenant that last had that key."""
        for key_owner, tenant_owner in retired.items():
            if key_owner not in self._by_owner and (tenant := self._by_owner.get(tenant_owner)):
                tenant.key_owners.add(key_owner)
                self._by_owner[key_owner] = tenant
