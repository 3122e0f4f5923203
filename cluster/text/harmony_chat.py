"""Reshaping an OpenAI conversation for gpt-oss's chat template, which takes less than the API.

The template reads one system message, and one call from each message. It names a result after the
latest call, fails on a tool with no description, and refuses words beside a thought and a call.
"""

from collections import defaultdict, deque

from cluster.text.chat_template import plain_message
from cluster.types import Json

INSTRUCTION_ROLES = "system", "developer"
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high"}  # the model knows only three


def harmony_variables(variables: Json) -> Json:
    changed: Json = {}
    if tools := variables.get("tools"):
        changed["tools"] = [t | {"function": {"description": ""} | t["function"]} for t in tools]
    if effort := NEAREST_EFFORT.get(str(variables.get("reasoning_effort"))):
        changed["reasoning_effort"] = effort
    return variables | changed


def harmony_messages(messages: list[Json]) -> list[Json]:
    messages = list(map(plain_message, messages))
    instructions = [m["content"] for m in messages if m["role"] in INSTRUCTION_ROLES]
    shaped = [{"role": "developer", "content": "\n\n".join(instructions)}] if instructions else []
    waiting = deque(m for m in messages if m["role"] not in INSTRUCTION_ROLES)
    while waiting:
        message, results = waiting.popleft(), []
        if thought := message.get("thinking") or message.get("reasoning_content"):
            message = message | {"thinking": str(thought)}
        if not message.get("tool_calls"):
            shaped.append(message)
            continue
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        shaped += _one_call_at_a_time(message, results)
    return shaped


def _one_call_at_a_time(message: Json, results: list[Json]) -> list[Json]:
    """A message for each call, followed by its results. The first has the thought and the words."""
    calls = message["tool_calls"]
    places = {call["id"]: place for place, call in enumerate(calls) if call.get("id")}
    answers = defaultdict(list)
    for order, result in enumerate(results):  # one that names no call goes by its order
        place = places.get(str(result.get("tool_call_id")), min(order, len(calls) - 1))
        answers[place].append(result)
    said = "\n".join(filter(None, (message.get("thinking"), message["content"])))
    shaped = []
    for place, call in enumerate(calls):
        thought = {"thinking": said} if said and place == 0 else {}
        shaped.append({"role": message["role"], "content": "", "tool_calls": [call]} | thought)
        shaped += answers[place]
    return shaped
