"""`cors_origins` and `allowed_hosts` on the whole app, with Chromium as the browser."""

import json

from tests.http.browser import chromium, generate, wait_for_playing
from tests.http.calls import PROMPT, SMALL

CALL = """async ([url, options]) => {
    try {
        const answer = await fetch(url, options);
        return [answer.status, answer.headers.get("x-request-id"), await answer.text()];
    } catch { return null; }
}"""
JOB = {"method": "POST", "body": json.dumps({"prompt": PROMPT, **SMALL})}


def named(service, name):
    return service.url.replace("127.0.0.1", name)


def test_without_keys_only_the_studio_on_a_known_name_is_served(start_stunts):
    service = start_stunts(allowed_hosts=["studio.test"])
    with chromium(loopback_names="*.test") as browser:
        page = browser.new_page()
        assert page.goto(named(service, "other.test")).status == 403
        status, _, text = page.evaluate(CALL, ["/v1/videos", {}])
        assert status == 403 and "allowed_hosts" in text
        with page.expect_response(f"{service.url}/v1/videos") as sent:
            page.evaluate(CALL, [f"{service.url}/v1/videos", JOB | {"mode": "no-cors"}])
        assert sent.value.status == 403
        assert service.http.get("/v1/videos", headers={"Host": "other.test"}).json()["data"] == []

        page.goto(named(service, "studio.test"))
        generate(page, PROMPT)
        wait_for_playing(page)


def test_a_listed_page_calls_with_a_key_and_reads_errors(start_stunts):
    site = start_stunts(["ann"])  # only somewhere for the pages to come from
    service = start_stunts(["ann"], cors_origins=[named(site, "app.test")])
    route, with_key = f"{service.url}/v1/videos", JOB | {"headers": {"Authorization": "Bearer ann"}}
    with chromium(loopback_names="*.test") as browser:
        page = browser.new_page()
        page.goto(named(site, "app.test") + "/health")
        status, request_id, text = page.evaluate(CALL, [route, with_key])
        assert (status, request_id) == (200, json.loads(text)["request_id"])
        assert page.evaluate(CALL, [route, JOB])[0] == 401
        page.goto(named(site, "other.test") + "/health")
        assert page.evaluate(CALL, [route, with_key]) is None
    assert len(service.http.get("/v1/videos").json()["data"]) == 1
