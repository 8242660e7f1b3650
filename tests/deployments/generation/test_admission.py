import contextlib

import pytest

from deployments.generation.admission import Admission
from deployments.runtime.errors import ApiError
from deployments.tenants.tenant import Tenant


@pytest.fixture
def held():
    with contextlib.ExitStack() as slots:
        yield slots


def fill(admission, tenant, held):
    for count in range(1000):
        try:
            held.enter_context(admission.slot(tenant))
        except ApiError as error:
            assert error.status == 429
            return count
    raise AssertionError("the queue has no bound")


@pytest.mark.parametrize(("count", "admitted"), [(1, [8]), (2, [8, 4]), (3, [8, 2, 2]), (20, [8] + [1] * 19)])
def test_one_tenant_may_fill_the_queue_and_the_others_keep_their_share(held, count, admitted):
    admission, tenants = Admission(8), [Tenant(str(k), one_of=count) for k in range(count)]
    assert [fill(admission, tenant, held) for tenant in tenants] == admitted
    held.close()
    assert admission.admitted == 0 and fill(admission, tenants[-1], held) == 8


@pytest.mark.parametrize("max_queued", [2, 12])
def test_max_queued_applies_below_and_above_max_queue(held, max_queued):
    admission, tenant = Admission(8), Tenant("a", "art", max_queued=max_queued, one_of=2)
    assert fill(admission, tenant, held) == max_queued
    with pytest.raises(ApiError, match=f"the tenant art, whose max_queued is {max_queued}"):
        admission.check(tenant)
    assert fill(admission, Tenant("b", one_of=2), held) >= 4


def test_neither_new_requests_nor_another_backlog_stop_a_takeover(held):
    admission, ann, bob = Admission(8), Tenant("ann", one_of=2), Tenant("bob", one_of=2)
    fill(admission, ann, held)
    while admission.may_take_over(ann):
        held.enter_context(admission.slot(ann, accepted=True))
    assert admission.admitted == 16
    fill(admission, bob, held)
    assert admission.may_take_over(bob)
