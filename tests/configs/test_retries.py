import http.server
import threading

import pytest
import requests

from jepaflow.configs.support import retries
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import Outage, patience, reporting_waits, retry_on_outage


@pytest.fixture
def answering(monkeypatch):
    """Makes a request to a server that gives these statuses in turn, and hangs up for None."""
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.01)
    statuses = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if status := statuses.pop(0):
                self.send_response_only(status)
                self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, requests.Session() as session:
        session.trust_env = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield statuses, lambda: session.get(f"http://127.0.0.1:{server.server_port}").raise_for_status()
        server.shutdown()


def test_a_server_that_is_busy_or_hangs_up_is_asked_again_and_said_so_once(answering, capsys):
    statuses, ask = answering
    statuses += [503, None, 429, 200, 200]
    retry_on_outage("http://me:secret@host", ask)
    assert statuses == [200]
    assert capsys.readouterr().err == "http://me:***@host is not answering; waiting for it.\n"


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_is_not_waited_for(answering, status):
    statuses, ask = answering
    statuses += [status, 200]
    with pytest.raises(requests.HTTPError):
        retry_on_outage("It", ask)


def test_the_outermost_patience_holds(answering):
    statuses, ask = answering
    statuses += [503, 200]
    with pytest.raises(Outage, match="Outer did not answer"):
        retry_on_outage("Outer", lambda: retry_on_outage("Inner", ask), seconds=0)


def test_time_lost_to_an_outage_is_reported_while_it_lasts(answering, monkeypatch):
    monkeypatch.setattr(retries, "TICK", 0.01)
    (statuses, ask), lost = answering, []

    def until_reported():
        statuses.append(200 if sum(lost) else 503)
        ask()

    with reporting_waits(lost.append):
        retry_on_outage("It", until_reported, seconds=60)
    assert set(lost) - {0.0} == {0.01}


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_patience_that_is_no_time_is_refused(monkeypatch, text):
    monkeypatch.setenv("JEPAFLOW_OUTAGE_SECONDS", text)
    with pytest.raises(InputError, match="JEPAFLOW_OUTAGE_SECONDS"):
        patience()
