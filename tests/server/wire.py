"""HTTP without a client's help, for requests that a client would not send."""

import http.client
import json


def send(server, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, headers or {"Content-Type": "application/json"})
    return connection


def fetch(server, path, body=None, headers=None):
    """The status, and the body as strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    connection = send(server, path, body, headers)
    response = connection.getresponse()
    result = response.status, json.loads(response.read(), parse_constant=refuse)
    connection.close()
    return result
