"""Turning one choice's tokens into events: detokenizing, stop strings and output parsing."""

from cluster.errors import EngineError, InvalidRequestError
from cluster.generation.events import Event, Finished, Started, TokenDelta
from cluster.generation.prepare import PreparedRequest
from cluster.generation.request import GenerationRequest
from cluster.text.detokenizer import Detokenizer, StopFilter
from worker.messages import EngineCoreOutput, Finish


class Choice:
    """`add` takes the engine's outputs one by one, and `take_events` gives what they amount to."""

    def __init__(self, index: int, prepared: PreparedRequest, request: GenerationRequest) -> None:
        self.index, self.engine_request = index, prepared.engine_request
        self.generated = 0
        self.finish: Finish | None = None
        self._prepared, self._request = prepared, request
        self._detokenizer = Detokenizer(
            prepared.tokenizer,
            self.engine_request.prompt if prepared.continues_prompt else [],
            request.skip_special_tokens,
            prepared.output_format.markers,
            echoed=bool(prepared.echo and prepared.echo.is_decoded),
        )
        self._stop_filter = StopFilter(prepared.stops, request.include_stop_str_in_output)
        self._parser = prepared.output_format.parser()
        self._stop_token: int | None = None
        # Since the last `take_events`:
        self._started: Started | None = None
        self._tokens, self._text = TokenDelta(), ""

    def add(self, replica: str, output: EngineCoreOutput) -> None:
        """Raises `InvalidRequestError` or `EngineError` if the output is an error."""
        if output.finish == "error":
            raise (InvalidRequestError if output.unfollowable else EngineError)(output.error)
        if self.generated == 0:
            self._started = Started(
                self.engine_request.prompt,
                self._prepared.tokenizer,
                replica,
                self.engine_request.files_digest,
                output.cached_tokens,
                output.prompt_logprobs,
                self._prepared.echo,
            )
        if self._request.max_tokens == 0:  # only the prompt was to be scored
            self.finish = "length"
            return
        self._add_token(output)
        if output.finish:
            self._write(self._detokenizer.flush())
        self.finish = "stop" if self._stop_filter.matched else output.finish
        if self.finish:
            self._text += self._stop_filter.flush()
        if output.finish == "stop" and output.token in self._request.stop_token_ids:
            self._stop_token = output.token

    def take_events(self) -> list[Event]:
        events: list[Event] = [self._started] if self._started else []
        events.append(self._tokens)
        if self._request.stream and self.finish:
            # The parser reads a last piece as a whole answer. How much text that piece has depends
            # on the reader's speed, which must not change what a stream says.
            events += self._parser.push(self._text, None)
            self._text = ""
        events += self._parser.push(self._text, self.finish)
        self._started, self._tokens, self._text = None, TokenDelta(), ""
        if self.finish == "length":
            events.append(Finished("length", None))
        elif self.finish:
            matched = self._stop_filter.matched or self._stop_token
            has_calls = self._parser.events.call_count > 0
            events.append(Finished("tool_calls" if has_calls else "stop", matched))
        return events

    def _add_token(self, output: EngineCoreOutput) -> None:
        token, detokenizer = output.token, self._detokenizer
        self.generated += 1
        self._tokens.tokens.append(token)
        self._tokens.logprobs += [output.logprobs] if output.logprobs else []
        if output.finish == "stop" and not self._request.include_stop_str_in_output:
            self._write(detokenizer.flush())
            self._tokens.offsets.append(detokenizer.length)
            return
        self._write(detokenizer.push(token))
        self._tokens.offsets.append(detokenizer.offset)
        if detokenizer.hides(token):  # a stop string can match a special token that is not shown
            self._write(self._prepared.tokenizer.piece(token), shown=False)

    def _write(self, text: str, shown: bool = True) -> None:
        if not self._stop_filter.matched:
            may_stop = self.generated >= (self._request.min_tokens or 0)
            self._text += self._stop_filter.push(text, may_stop, shown)
