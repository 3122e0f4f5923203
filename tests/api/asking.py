"""Short forms of the calls that many tests make of a raw client."""


def upload(client, name, folder, **query):
    paths = (path for path in folder.rglob("*") if path.is_file())
    files = [("files", (f"checkpoint/{path.name}", path.read_bytes())) for path in paths]
    return client.put(f"/v1/adapters/{name}", files=files, params=query)


def served(client, name):
    """The digest that a request gets, or else its status."""
    response = client.post("/v1/completions", json={"model": name, "prompt": "x"})
    return response.headers.get("x-polyrank-adapter", response.status_code)


def names(client):
    return [card["name"] for card in client.get("/v1/adapters").json()["data"]]


def complete(client, model, prompt, max_tokens=6, **extra):
    """Greedy, of a known length, and as `assert_parity` takes it."""
    return client.openai.completions.create(
        model=model, prompt=prompt, max_tokens=max_tokens, temperature=0, logprobs=0,
        extra_body={"ignore_eos": True, "return_token_ids": True} | extra,
    )  # fmt: skip


def error_of(response):
    return response.status_code, response.json()["error"]["message"]
