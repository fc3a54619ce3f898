"""The official clients of the other APIs, pointed at a server of ours."""

import json

import anthropic
import ollama


def anthropic_client(api, key="none"):
    """It checks every response and event against its own types."""
    return anthropic.Anthropic(
        base_url=api.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


def ollama_client(api, key="none"):
    return ollama.Client(api.url, headers={"Authorization": f"Bearer {key}"})


def responses_client(api, key="none"):
    """It checks every response and event against its own types."""
    strict = {"_strict_response_validation": True}
    return api.client.with_options(api_key=key, _extra_kwargs=strict).responses


def post(api, path, body, **headers):
    return api.request(path, json.dumps(body).encode(), **headers)


def ask_every_api(api, bodies, **headers):
    """The object `lumabri` that each path gives for its body."""
    found = []
    for path, body in bodies.items():
        asked = body | {"stream": False, "return_token_ids": True}
        status, answer = post(api, path, asked, **headers)
        assert status == 200, answer
        found.append({key: answer["lumabri"][key] for key in ("prompt_ids", "token_ids")})
    return found
