"""The studio while its service dies, hangs or loses answers."""

import contextlib
import http.server
import socket
import threading
from types import SimpleNamespace

from playwright.sync_api import expect

from reelserve.config import application
from tests.http.browser import generate, press, studio, submitted, wait_for_playing
from tests.http.calls import PROMPT, completed, connected, download, health_when, until
from tests.http.server_process import server_process
from tests.service.jobs.helpers import EVERY_STEP_S, holding, stored_steps, stunt_config


@contextlib.contextmanager
def proxy_without_routes(listener):
    """Answers as Serve's proxy does until the application has started: a 404 in plain text."""

    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(404)

        do_POST = do_GET

    proxy = http.server.ThreadingHTTPServer(None, NotFound, bind_and_activate=False)
    proxy.socket.close()
    proxy.socket = listener.dup()
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    try:
        yield
    finally:
        proxy.shutdown()
        proxy.socket.close()


def test_an_open_job_goes_on_across_a_real_restart(tmp_path):
    args = application(stunt_config(tmp_path, checkpoint_every_s=EVERY_STEP_S, lease_s=2))["args"]
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        service = SimpleNamespace(
            url=f"http://127.0.0.1:{listener.getsockname()[1]}", args=args, notes=tmp_path
        )
        cleanup.enter_context(connected(service))
        with holding(service, "step-3"), server_process(args, listener):
            health_when(service, 200)
            page = cleanup.enter_context(studio(service.url))
            job = generate(page, PROMPT)
            expect(page.locator("#status")).to_contain_text("Step 3 of 8")
            until(lambda: stored_steps(service, job) == [3])

        with proxy_without_routes(listener):
            expect(page.locator("#service-error")).to_contain_text("not ready: its address answered 404")
            press(page, "Generate")
            expect(page.locator("#request-error")).to_contain_text("not ready")
        # Nothing takes the listener's connections now, as if the service hung.
        expect(page.locator("#service-error")).to_contain_text("has not answered for 10 s")

        args["models"].append({"source": "demo"})
        with server_process(args, listener):
            with holding(service, "step-5"):
                expect(page.locator("#status")).to_contain_text("Step 5 of 8")
                expect(page.locator("#resumed")).to_contain_text("Resumed from step 3")
            wait_for_playing(page)
            expect(page.locator("#model option")).to_have_text(["stunts", "demo"])
            expect(page.get_by_role("alert")).to_have_count(0)
            assert completed(service, job)["effective"]["resumed_from_step"] == 3


def test_a_lost_answer_makes_no_second_job_and_a_stale_cancel_deletes_nothing(start_stunts):
    service = start_stunts()

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    with studio(service.url) as page:
        page.get_by_label("Prompt", exact=True).fill(PROMPT)
        for news in ("**/events", "**/v1/videos?*"):
            page.route(news, lambda route: route.abort())
        expect(page.locator("#service-error")).to_contain_text("cannot be reached")
        with holding(service, "step-1"):
            page.route("**/v1/videos", lose_the_answer, times=1)
            press(page, "Generate")
            expect(page.locator("#request-error")).to_contain_text("cannot be reached")
            job = submitted(page, "Generate")
        assert download(service, job)
        press(page, "Cancel")
        expect(page.locator("#result-error")).to_have_text("It had already completed, so it is kept.")
        wait_for_playing(page)
    assert [each["id"] for each in service.http.get("/v1/videos").json()["data"]] == [job["id"]]
