import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from deployments.ingress.middleware.browsers import add_browser_rules
from deployments.settings.service import read_settings
from models.errors import SetupError

FIREFOX = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}
NODE = {"User-Agent": "node", "Sec-Fetch-Mode": "cors", "Accept-Language": "*"}
POWERSHELL = {"User-Agent": "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0; en-US) PowerShell/7.4.1"}
APP = "https://app.example"


def client(prefix="", has_keys=False, **args):
    app = FastAPI()
    add_browser_rules(app, read_settings(args), has_keys)
    app.api_route("/v1/videos", methods=["GET", "POST", "DELETE"])(lambda: "served")
    app.get("/v1/broken")(lambda: 1 / 0)
    return TestClient(app, f"http://127.0.0.1:8000{prefix}", raise_server_exceptions=False, root_path=prefix)


def refused_for(http, headers, method="GET"):
    """The config key that the refusal names, or None if the request is served."""
    answer = http.request(method, "/v1/videos", headers=headers)
    if answer.status_code == 200:
        return None
    assert answer.status_code == 403
    [key] = [key for key in ("cors_origins", "allowed_hosts") if key in answer.json()["error"]["message"]]
    return key


@pytest.mark.parametrize("prefix", ["", "/prefix"])
@pytest.mark.parametrize(
    "origin", [APP, "null", "", "http://127.0.0.1:8001", "http://127.0.0.1:8000.example"]
)
def test_another_sites_page_is_refused(prefix, origin):
    for method in ("GET", "POST", "DELETE", "OPTIONS"):
        assert refused_for(client(prefix), {"Origin": origin}, method) == "cors_origins"


def test_another_site_may_link_and_embed_but_not_fetch():
    for use, key in (("document", None), ("video", None), ("empty", "cors_origins")):
        assert refused_for(client(), {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": use}) == key


@pytest.mark.parametrize("host", ["site.example:8000", "localhost.example", "127.0.0.1.example"])
def test_a_browser_is_refused_under_a_foreign_name_and_a_program_is_not(host):
    for browser in (FIREFOX, {"Origin": f"http://{host}"}, {"Sec-Fetch-Site": "same-origin"}):
        assert refused_for(client(), browser | {"Host": host}) == "allowed_hosts"
    for program in ({}, {"User-Agent": "curl/8.5.0"}, NODE, POWERSHELL):
        assert refused_for(client(allowed_hosts=["other"]), program | {"Host": host}, "POST") is None


@pytest.mark.parametrize(
    "host", ["localhost:8000", "a.localhost", "192.0.2.7:80", "[::1]:8000", "[::1]", "GPU-box.:1", "a.b.lan"]
)
def test_the_studio_works_on_localhost_addresses_and_listed_names(host):
    http = client(allowed_hosts=["gpu-Box", "*.lan"])
    assert refused_for(http, FIREFOX | {"Host": host, "Origin": f"http://{host}"}, "POST") is None
    assert refused_for(http, FIREFOX | {"Host": "notlan"}) == "allowed_hosts"


def test_the_studio_works_behind_a_proxy_that_rewrites_the_host():
    assert refused_for(client(), {"Origin": APP, "Sec-Fetch-Site": "same-origin"}, "POST") is None


def test_with_keys_only_preflights_and_a_given_list_of_hosts_are_checked():
    foreign = FIREFOX | {"Origin": APP, "Host": "site.example"}
    assert refused_for(client(has_keys=True), foreign, "POST") is None
    assert refused_for(client(has_keys=True, allowed_hosts=["other"]), foreign) == "allowed_hosts"
    preflight = foreign | {"Access-Control-Request-Method": "POST"}
    assert refused_for(client(has_keys=True), preflight, "OPTIONS") == "cors_origins"


@pytest.mark.parametrize(("entry", "allowed"), [(APP, APP), ("HTTPS://App.example:443/", APP), ("*", "*")])
def test_a_listed_origin_can_read_answers_and_errors(entry, allowed):
    http = client(cors_origins=[entry])
    for path, host, status in (
        ("videos", "localhost", 200),
        ("broken", "localhost", 500),
        ("videos", "a", 403),
    ):
        answer = http.get(f"/v1/{path}", headers={"Origin": APP, "Host": host})
        assert (answer.status_code, answer.headers["Access-Control-Allow-Origin"]) == (status, allowed)


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        *(
            ("cors_origins", e)
            for e in ("a.example", f"{APP}/page", "https://*.a", "null", f"{APP}:70000", "")
        ),
        *(("allowed_hosts", e) for e in (APP, "a.example:8000", "a*.example", "a b", "")),
    ],
)
def test_a_bad_entry_stops_start_up(key, entry):
    with pytest.raises(SetupError, match=f"{key}.0: .* is not a.*such as"):
        read_settings({key: [entry]})
