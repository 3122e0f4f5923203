"""A user's program, which binds Polyrank into its own Serve application and calls its handle.

It takes `build_app`'s arguments as JSON and two adapters' folders, and prints what it saw.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import ray
from ray import serve

from examples import router

GREEDY = {"prompt": [5, 6, 7], "temperature": 0, "logprobs": 0, "return_token_ids": True}
GREEDY |= {"ignore_eos": True, "max_tokens": 8}


def kill_a_rank(head_pid):
    for process in psutil.Process(head_pid).children(recursive=True):
        with suppress(psutil.Error):
            if "RankActor" in "".join(process.cmdline()):
                return os.kill(process.pid, signal.SIGKILL)
    raise AssertionError("no rank runs")


def refusal(response):
    try:
        response.result()
    except ValueError as error:
        return str(error).splitlines()[-1]


def main(arguments, folder, embedder, port, head_pid):
    ray.init()
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(router.app(json.loads(arguments)), name="mine")
    llm = serve.get_deployment_handle("Ingress", "mine")
    streaming = llm.options(stream=True)
    seen = {"loaded": llm.load.remote("b", folder).result()}
    seen["whole"] = llm.completions.remote(GREEDY | {"model": "b"}).result()
    llm.load.remote("e", embedder).result()
    seen["vector"] = llm.embeddings.remote({"model": "e", "input": [5, 6, 7]}).result()
    seen["bad"] = refusal(llm.chat.remote({"model": "b", "messages": 7}))

    endless = GREEDY | {"model": "b", "max_tokens": 500, "n": 64}
    next(iter(call := streaming.completions.remote(endless | {"stream": True})))
    call.cancel()
    call = llm.completions.remote(endless)
    time.sleep(1)
    call.cancel()

    seen["chunks"] = []
    body = GREEDY | {"model": "b", "stream": True, "max_tokens": 500}
    for chunk in streaming.completions.remote(body):
        if not seen["chunks"]:
            kill_a_rank(int(head_pid))
        seen["chunks"].append(chunk)
    llm.unload.remote("b").result()
    seen["unloaded"] = refusal(llm.completions.remote(GREEDY | {"model": "b"}))
    print("SEEN", json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
