"""`polyrank eval`: each adapter's loss on held-out data, with all of them in the same batches."""

import asyncio
import json
import uuid
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path

from tqdm import tqdm

from cluster.api.calls import Calls, builtin_errors
from cluster.generation.events import Started
from cluster.generation.request import GenerationRequest
from cluster.tenants import NO_TENANT
from cluster.text.tokenizer import Tokenizer
from deploy.config.settings import Settings
from deploy.offline.engine import for_each, offline_engine
from deploy.offline.examples import Example, read_examples
from deploy.tables import table
from lora.checkpoint.folder import CONFIG, checkpoints


@dataclass
class Score:
    name: str  # as the user knows the model or adapter
    model: str  # as the engine does
    total: float = 0  # of the tokens' negative log-probabilities
    tokens: int = 0

    @property
    def loss(self) -> float:
        return self.total / self.tokens


def evaluate(settings: Settings, sources: list[str], data: Path, as_json: bool) -> None:
    """Print the losses of the base model and of `sources`, best first."""
    examples, adapters = read_examples(data), _adapters(sources)
    settings.state_dir = None  # a server's state dir must not get these adapters

    async def run() -> list[Score]:
        async with offline_engine(settings, "an evaluation") as calls:
            return await score_all(calls, await load_all(calls, adapters), examples)

    scores = sorted(asyncio.run(run()), key=lambda score: score.loss)
    if as_json:
        rows = [{"name": own.name, "loss": own.loss, "tokens": own.tokens} for own in scores]
        print(json.dumps(rows, indent=2))
    else:
        cells = ((own.name, f"{own.loss:.4f}", own.tokens) for own in scores)
        print(table(("NAME", "LOSS", "TOKENS"), cells))


async def load_all(calls: Calls, adapters: list[str]) -> list[Score]:
    """Load the adapters, and return an empty score for the base model and for each."""
    base = calls.service.config.model_name
    scores = [Score(base, base)]
    for source in tqdm(adapters, "Loading", unit="adapter", leave=False):
        # A path may be longer than a name can be.
        scores.append(Score(source, model := f"{len(scores)} {ascii(source)[-200:]}"))
        try:
            await calls.load(model, source, Path.cwd(), None)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    return scores


async def score_all(calls: Calls, scores: list[Score], examples: list[Example]) -> list[Score]:
    """Add every example to every score."""
    service = calls.service

    @lru_cache(service.config.engine.max_num_seqs)
    def tokens_of(index: int, tokenizer: Tokenizer) -> asyncio.Future[tuple[list[int], int]]:
        """Checkpoints nearly always share a tokenizer, so a line is tokenized once for all."""
        return asyncio.ensure_future(asyncio.to_thread(examples[index].tokens, tokenizer))

    async def add(pair: tuple[int, Score]) -> None:
        index, score = pair
        try:
            with builtin_errors():
                model = await service.resolve(score.model, NO_TENANT)
                tokens, first = await tokens_of(index, model.tokenizer)
                logprobs = (
                    await _logprobs(calls, score.model, tokens) if first < len(tokens) else []
                )
        except ValueError as error:
            raise ValueError(f"line {examples[index].line}, with {score.name}: {error}") from None
        score.total -= sum(answer := logprobs[first - 1 :])
        score.tokens += len(answer)
        progress.update()

    with tqdm(total=len(examples) * len(scores), desc="Scoring", unit="sequence") as progress:
        await for_each(calls, product(range(len(examples)), scores), add)
    if not all(score.tokens for score in scores):
        raise ValueError("the data has no token to score")
    return scores


async def _logprobs(calls: Calls, model: str, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    request = GenerationRequest(
        id=uuid.uuid4().hex, model=model, prompts=[tokens], max_tokens=0, prompt_logprobs=0,
        use_model_defaults=False,
    )  # fmt: skip
    started = (await calls.service.complete(request))[0][0]
    assert isinstance(started, Started)
    return [own.logprob for own in started.prompt_logprobs or ()]


def _adapters(sources: list[str]) -> list[str]:
    """The sources, with each training run's folder expanded to its checkpoints."""
    found = []
    for source in sources:
        inner = checkpoints(folder := Path(source).expanduser())
        found += [str(Path(source, name)) for name in inner]
        found += [source] * (not inner or (folder / CONFIG).is_file())
    return list(dict.fromkeys(found))
