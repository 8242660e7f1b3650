import pytest

from deployments.ingress.middleware.api_keys import ApiKeys, owner_of_tenant
from deployments.settings.service import read_settings
from models.errors import Refused, SetupError
from reelserve.config import private_config, settings_of
from reelserve.launch import serve_config


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, keys in {
        "A": "secret-1, secret-2",
        "B": "secret-2",
        "NONE": " , ",
        "REELSERVE_API_KEYS": "",
    }.items():
        monkeypatch.setenv(name, keys)


def keys_of(tenants):
    settings = read_settings({"tenants": tenants})
    return ApiKeys(settings.api_keys_env, settings.tenants)


@pytest.mark.parametrize(
    ("tenants", "said"),
    [
        ({"a": {"keys_env": "NONE"}}, "tenants.a.keys_env: NONE is empty"),
        ({"a": {"keys_env": "A"}, "b": {"keys_env": "B"}}, "a and b have a key in common, in A and B"),
        ({"a": {"keys_env": "A", "weight": 0}}, "tenants.a.weight must be at least 0.001, not 0"),
        ({"a": {"keys_env": "A", "max_queued": 0}}, "tenants.a.max_queued must be at least 1"),
        ({"a": {"keys_env": "A", "max_priority": "top"}}, "max_priority must be 'low', 'normal' or 'high'"),
        ({"a": {"keys_env": "A", "wieght": 2}}, "did you mean weight"),
        ({"a": {"keys": "secret-1"}}, "tenants.a.keys is not supported; put the keys in an environment"),
        ({"a": {"keys_env": "secret-1"}}, "give the name of an environment variable"),
        ({"a": {}}, "tenants.a.keys_env is required"),
        ({"": {"keys_env": "A"}}, "a tenant's name is 1 to 64 printable characters"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause_and_no_key(tenants, said):
    with pytest.raises(SetupError) as refusal:
        keys_of(tenants)
    assert said in str(refusal.value) and "secret" not in str(refusal.value)


def test_a_tenants_owner_never_changes():
    assert owner_of_tenant("a") == "tenant-ca978112ca1bbdcafac231b39a23dc4d"


def test_only_a_lone_caller_may_use_high_without_being_given_it(monkeypatch):
    assert keys_of({}).tenant("").ticket("high").priority == "high"
    monkeypatch.setenv("REELSERVE_API_KEYS", "ann")
    assert keys_of({}).tenant("Bearer ann").ticket("high").priority == "high"
    keys = keys_of({"a": {"keys_env": "A"}})
    for key in ("ann", "secret-1"):
        with pytest.raises(Refused, match="max_priority is normal"):
            keys.tenant(f"Bearer {key}").ticket("high")


def test_a_key_that_is_still_listed_as_plain_belongs_to_its_tenant(monkeypatch):
    monkeypatch.setenv("REELSERVE_API_KEYS", "secret-1")
    keys = keys_of({"a": {"keys_env": "A"}})
    assert [keys.tenant("Bearer secret-1")] == [keys.tenant("Bearer secret-2")] == keys.tenants.all


def test_a_private_service_needs_no_tenants_keys(tmp_path):
    config = serve_config({"tenants": {"a": {"keys_env": "NONE"}}})
    assert settings_of(private_config(config, tmp_path)).tenants == {}
