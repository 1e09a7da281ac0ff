import http.client

import pytest

from budwood.errors import InvalidArgumentError
from budwood.server.http.settings import HttpSettings
from support.serving import HELLO, HOST, serving

PAGE = "http://localhost:5173"
ALLOWED = "access-control-allow-origin"


def preflight(server, origin):
    connection = http.client.HTTPConnection(HOST, server.port)
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    connection.request("OPTIONS", "/v1/chat/completions", headers={"Origin": origin, **asked})
    headers = connection.getresponse().headers
    connection.close()
    return headers


def test_no_page_is_allowed_by_default(server):
    assert ALLOWED not in preflight(server, PAGE)
    assert ALLOWED not in server.request("/v1/models", headers={"Origin": PAGE}).headers


def test_a_named_page_can_ask_without_a_key_and_read_every_answer(llm):
    with serving(llm, api_key="secret", cors_origins=[PAGE]) as server:
        headers = preflight(server, PAGE)
        assert (headers[ALLOWED], headers["access-control-allow-headers"]) == (PAGE, "authorization")
        assert ALLOWED not in preflight(server, "http://localhost:1")
        for key, status in (("secret", 200), ("wrong", 401)):
            body = {"messages": HELLO, "max_tokens": 2, "stream": True}
            response = server.request(
                "/v1/chat/completions", body, headers={"Origin": PAGE, "Authorization": f"Bearer {key}"}
            )
            assert (response.status, response.headers[ALLOWED]) == (status, PAGE)


@pytest.mark.parametrize("origin", ["localhost:5173", PAGE + "/", ""])
def test_an_origin_that_no_browser_sends_is_refused(origin):
    with pytest.raises(InvalidArgumentError, match="origin"):
        HttpSettings(cors_origins=[origin])
