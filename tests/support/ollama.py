"""Ollama's client, pointed at a test's server, and its wire format."""

import ollama

from support.server import PATIENCE, strict_json


def client_of(server):
    return ollama.Client(server.url, timeout=PATIENCE, trust_env=False, verify=False)


def lines_of(response):
    """The objects of a stream that ended well."""
    assert response.status_code == 200, response.text[:300]
    lines = [strict_json(line) for line in response.text.splitlines()]
    assert lines[-1]["done"]
    return lines


def error_of(response, status=400):
    assert response.status_code == status, response.text[:300]
    assert response.json().keys() == {"error"} and isinstance(response.json()["error"], str)
    return response.json()["error"]
