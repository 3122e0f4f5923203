"""Ask the base model and every adapter the same question, concurrently.

Start a server on port 8000, then run `python examples/chat.py [QUESTION]`.
"""

import asyncio
import sys

from openai import AsyncOpenAI


async def ask(client: AsyncOpenAI, model: str, question: str) -> None:
    stream = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_tokens=60,
        temperature=0,
        stream=True,
    )
    answer = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    print(f"{model}: {answer}")


async def main(question: str) -> None:
    async with AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none") as client:
        models = [model.id async for model in client.models.list()]
        await asyncio.gather(*(ask(client, model, question) for model in models))


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "What is the capital of France?"))
