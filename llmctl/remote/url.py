"""--url: the engine of a running server, llmctl's or any other that speaks OpenAI's API."""

import random
import threading
import time
from dataclasses import replace

from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError, UsageError
from llmctl.core.events import Event, Finish, Prompt, PromptScores, TokenScore
from llmctl.core.reporter import Reporter, throttled
from llmctl.core.request import BASE, Json, Request, Sampling
from llmctl.engine.base import Engine
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import has_images, is_system, with_image_urls
from llmctl.remote.http import Http, RetryableError, SilenceError
from llmctl.remote.openai import Reply, body_of
from llmctl.remote.served import as_chosen, discover, has_busy_slots, has_changed
from llmctl.remote.stream import RemoteStream
from llmctl.settings import LOAD_OPTIONS, OPTIONS, Settings
from llmctl.settings.intent import LoadSettings

_RAW_TOKENS = 1024  # OpenAI's own default for /completions is 16.


class UrlEngine(Engine):
    """Sends each request over HTTP on a thread of its own, and retries it while the server cannot answer."""

    def __init__(self, settings: LoadSettings, reporter: Reporter) -> None:
        _refuse_load_options(settings)
        self._settings, self._note = settings, throttled(reporter.note)
        self._http = Http(settings.url or "", settings.api_key)
        try:
            self._served = served = discover(self._http, settings, reporter)
        except BaseException:
            self._http.close()
            raise
        self._info = as_chosen(served.info, settings)
        self._http.patience = limits.URL_SILENCE_SECONDS if served.is_llmctl else limits.URL_OTHER_SILENCE_SECONDS
        # A batch queues twice its size. That suits llmctl, but a --max-batch of the user's is a limit.
        self._slots = threading.Semaphore(settings.max_batch or 2 * served.info.max_batch)
        self._streams: set[RemoteStream] = set()
        self._closed = False
        self._answers = 0
        self._last_heard = -float("inf")  # When any request last got a piece of its answer.
        why = "as named" if settings.adapters or settings.model else "its first model"
        setup = self._info.model(None).setup
        how = f" It runs with: {setup.summary()}." if setup else ""
        reporter.note(f"Using {self._info.default} at {self._http.root}: {why}.{how}")

    def submit(self, request: Request) -> Stream:
        request = self._complete(request)
        if request.reference is not None and not self._served.is_llmctl:
            raise RequestError("This server cannot score a reference.", code="unsupported")
        if request.choices and not self._served.is_llmctl:  # Most would ignore the list, and none gives probabilities.
            raise RequestError("Only llmctl's server can hold an answer to choices.", code="unsupported")
        if request.regex is not None and not self._served.is_llmctl:
            raise RequestError("Only llmctl's server is known to hold an answer to a regex.", code="unsupported")
        stream = RemoteStream(request.model or "")
        self._streams.add(stream)
        stream.when_done(self._streams.discard)
        if self._closed:
            raise EngineGone("The connection to the server was closed.")
        threading.Thread(target=self._run, args=(request, stream), daemon=True).start()
        return stream

    def render(self, request: Request) -> Prompt:
        return self._render(self._complete(request)) if self._served.is_llmctl else super().render(request)

    def load_adapter(self, name: str, path: str) -> list[str]:
        names = ", ".join(adapter.name for adapter in self.info.adapters) or "none"
        message = "With --url, only the server's own adapters can be used."
        raise RequestError(message, f"In this chat: {names}.", code="unsupported")

    def close(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            stream.put(EngineGone("The connection to the server was closed."))
            stream.abort()
        self._http.close()

    def _complete(self, request: Request) -> Request:
        """With what a local engine would add by itself."""
        if request.template or (request.score_prompt and request.messages is not None):
            raise RequestError("A server applies its own template, and scores only raw prompts.", code="unsupported")
        model = self._served.base if request.model == BASE else request.model or self.info.default
        if model is None:
            raise RequestError("The server does not say which model is the base.", "Name it with --model.")
        if self._served.is_llmctl:
            self.info.resolve(model)  # The server might let its default answer to any name.
        sampling, messages = request.sampling_over(self._settings.sampling), request.messages
        if messages is None and not self._served.is_llmctl:
            sampling = sampling.over(Sampling(max_tokens=_RAW_TOKENS))
        if messages and self._settings.strip_system:
            messages = [message for message in messages if not is_system(message)]
        if messages and self._settings.system is not None and not is_system(messages[0]):
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        if request.thinking is None and "enable_thinking" not in (request.template_args or {}):
            request = replace(request, thinking=self._settings.think)
        return replace(request, model=model, sampling=sampling, messages=messages and with_image_urls(messages))

    def _render(self, request: Request) -> Prompt:
        reply = self._http.json(f"{self._http.root}/tokenize", _with_reference(request) | {"return_prompt": True})
        return Prompt(reply["prompt"], reply["tokens"], reply["reference_tokens"])

    def _run(self, request: Request, stream: RemoteStream) -> None:
        with self._slots:
            try:
                self._persist(request, stream)
            except RequestError as error:
                # Every row would fail in the same way.
                is_unserved = error.code == "model_not_found" and request.model == self.info.default
                stream.put(EngineGone(error.message, error.fix) if is_unserved else error)
            except LlmctlError as error:
                stream.put(error)
            except Exception:
                stream.put(self._http.not_openai())

    def _persist(self, request: Request, stream: RemoteStream) -> None:
        tries, answers = 0, self._answers
        while not stream.done:
            try:
                self._attempt(request, stream)
                self._answers += 1
            except SilenceError:
                if stream.has_begun or not self._is_answering_others():
                    raise
                self._note(f"{self._http.root} is busy with other requests. Waiting.")
            except RetryableError as error:
                # A rate limit that lets other requests through is no reason to give up.
                is_turn_taking = error.status == 429 and answers != self._answers
                tries, answers = min(tries + 1, limits.URL_RETRIES + (not is_turn_taking)), self._answers
                if not stream.rewind():
                    raise EngineGone(error.message) from error
                if tries > (limits.URL_WATCHED_RETRIES if stream.watched else limits.URL_RETRIES):
                    raise self._verdict(error, request, tries) from error
                self._note(f"{error.message} Trying again.")
                backoff = limits.URL_RETRY_SECONDS * 2 ** (tries - 1) * random.uniform(0.75, 1.25)
                stream.ended.wait(max(backoff, min(error.wait, limits.URL_RETRY_AFTER_SECONDS)))

    def _is_answering_others(self) -> bool:
        """llama-server and Ollama say nothing to a request while it waits for its turn."""
        was_heard = time.monotonic() - self._last_heard < self._http.patience
        return was_heard or has_busy_slots(self._http)

    def _verdict(self, error: RetryableError, request: Request, tries: int) -> LlmctlError:
        """If the server can answer something else, the request is at fault, and must not hold up its batch for ever."""
        if error.status == 500:
            simple = Request(messages=[{"role": "user", "content": "Hi"}], sampling=Sampling(max_tokens=1))
            try:
                self._exchange(replace(simple, model=request.model), RemoteStream(""))
                return GenerationError(error.message, code=error.code)
            except LlmctlError:
                pass
        return EngineGone(error.message, f"Gave up after {tries} tries.")

    def _attempt(self, request: Request, stream: RemoteStream) -> None:
        last = self._generate(request, stream) if request.reference is None else self._score(request, stream)
        if self._served.is_llmctl and not (stream.done or stream.watched):  # Asked last, to cover the whole answer.
            stream.stale = has_changed(self._http, self._served.info, request.model)
        stream.add(*last)

    def _generate(self, request: Request, stream: RemoteStream) -> list[Event]:
        last = self._exchange(request, stream)
        if isinstance(request.prompt, str):
            stream.prompt = Prompt(request.prompt, [])
        elif self._served.is_llmctl and not stream.done:  # Asked last, so that the first token does not wait for it.
            stream.prompt = self._render(request)
        return last

    def _exchange(self, request: Request, stream: RemoteStream) -> list[Event]:
        """Pass on the events as they come, but for the last ones, which are returned."""
        route = "completions" if request.messages is None else "chat/completions"
        reply, is_marked = Reply(request.score_prompt), False
        for chunk in self._http.chunks(f"{self._http.api}/{route}", body_of(request), stream):
            is_marked |= chunk is None
            if events := list(reply.read(chunk)) if chunk else []:
                self._last_heard = time.monotonic()
                stream.add(*events)
        if not (is_marked or reply.reason):
            raise RetryableError(f"The connection to {self._http.root} was lost before the answer was whole.")
        return reply.close()

    def _score(self, request: Request, stream: RemoteStream) -> list[Event]:
        """The server tokenises the reference as it would a trained answer, and then scores an echo of it all."""
        stream.prompt = prompt = self._render(request)
        if has_images(request.messages):  # Ids say nothing of an image.
            reply = Reply()
            scores = reply.read(self._http.json(f"{self._http.root}/score", _with_reference(request)))
            pairs = zip((x for x in scores if isinstance(x, TokenScore)), prompt.reference_ids, strict=True)
            return [PromptScores(tuple(replace(score, id=token) for score, token in pairs)), *reply.close()]
        ids, echo = [*prompt.ids, *prompt.reference_ids], RemoteStream("")
        scoring = Request(prompt=ids, model=request.model, sampling=Sampling(max_tokens=0), score_prompt=True)
        echo.add(*self._exchange(replace(scoring, logprobs=request.logprobs, cache_salt=request.cache_salt), echo))
        scored = echo.result()
        tokens = [replace(score, id=token) for score, token in zip(scored.prompt_scores, ids, strict=True)]
        return [PromptScores(tuple(tokens[len(prompt.ids) :])), Finish("length", scored.finish.usage)]


def _with_reference(request: Request) -> Json:
    return body_of(request) | {"reference": request.reference, "reference_calls": request.reference_calls}


def _refuse_load_options(settings: Settings) -> None:
    for name in sorted(LOAD_OPTIONS):
        if getattr(settings, name) != getattr(Settings, name):
            message = f"{OPTIONS[name].flag} cannot apply with --url: the server has loaded its model already."
            raise UsageError(message, "Leave it out here, and give it to the server.")
