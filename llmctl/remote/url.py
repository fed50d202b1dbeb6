"""--url: the engine of a running server, llmctl's or any other that speaks OpenAI's API."""

import random
import threading
import time
from dataclasses import replace
from http import HTTPStatus

from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError, UsageError
from llmctl.core.events import Event, Finish, Prompt, PromptScores, TokenScore
from llmctl.core.reporter import Reporter, throttled
from llmctl.core.request import BASE, Json, Message, Request, Sampling, check_request
from llmctl.engine.base import Engine, OldFingerprints
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import has_images, is_system, with_image_urls
from llmctl.remote.http import Http, RetryableError, SilenceError
from llmctl.remote.openai import Reply, body_of, with_strict_calls
from llmctl.remote.served import as_chosen, discover, has_busy_slots, has_changed
from llmctl.remote.stream import RemoteStream
from llmctl.settings import LOAD_OPTIONS, OPTIONS, Settings
from llmctl.settings.intent import LoadSettings

_RAW_TOKENS = 1024  # OpenAI's own default for /completions is 16.


class UrlEngine(Engine):
    """Sends each request over HTTP on a thread of its own, and retries it while the server cannot answer."""

    def __init__(self, settings: LoadSettings, reporter: Reporter) -> None:
        _refuse_load_options(settings)
        self._settings = settings
        self._note = throttled(reporter.note)
        self._http = Http(settings.url or "", settings.api_key)
        try:
            served = discover(self._http, settings, reporter)
        except BaseException:
            self._http.close()
            raise
        self._served = served
        self._info = as_chosen(served.info, settings)
        silence_seconds = limits.URL_SILENCE_SECONDS if served.is_llmctl else limits.URL_OTHER_SILENCE_SECONDS
        self._http.silence_seconds = silence_seconds
        # A batch queues twice its size. That suits llmctl, but a --max-batch of the user's is a limit.
        self._slots = threading.Semaphore(settings.max_batch or 2 * served.info.max_batch)
        self._streams: set[RemoteStream] = set()
        self._closed = False
        self._answered_count = 0
        self._last_heard = -float("inf")  # When any request last got a piece of its answer.
        why = "as named" if settings.adapters or settings.model else "its first model"
        setup = self._info.model(None).setup
        how = f" It runs with: {setup.summary()}." if setup else ""
        reporter.note(f"Using {self._info.default} at {self._http.root}: {why}.{how}")

    def submit(self, request: Request) -> Stream:
        check_request(request)
        request = self._with_settings(request)
        if not self._served.is_llmctl:
            _refuse_llmctl_features(request)
            # Other servers' logprobs may follow the temperature, or lack the end of turn, so they cannot stand in.
            request = replace(request, confidence=False)
            if request.messages:
                request = replace(request, messages=with_strict_calls(request.messages))
        stream = RemoteStream(request.model or "")
        self._streams.add(stream)
        stream.when_done(self._streams.discard)
        if self._closed:
            raise EngineGone("The connection to the server was closed.")
        threading.Thread(target=self._run, args=(request, stream), daemon=True).start()
        return stream

    def render(self, request: Request) -> Prompt:
        return self._render(self._with_settings(request)) if self._served.is_llmctl else super().render(request)

    def load_adapter(self, name: str, path: str) -> list[str]:
        names = ", ".join(adapter.name for adapter in self.info.adapters) or "none"
        message = "With --url, only the server's own adapters can be used."
        raise RequestError(message, f"In this chat: {names}.", code="unsupported")

    def old_fingerprints(self, model: str) -> OldFingerprints:
        from llmctl.fingerprint import old

        if self._served.is_llmctl:
            served = OldFingerprints(**self._http.fetch_object(f"{self._http.root}/old_fingerprints", {"model": model}))
        else:
            served = OldFingerprints(v1=self._served.info.fingerprint, v2=self._served.info.fingerprint)
        return old.of_client(served, self.info.default, self.info.model(model).defaults, self._settings)

    def close(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            stream.put(EngineGone("The connection to the server was closed."))
            stream.abort()
        self._http.close()

    def _with_settings(self, request: Request) -> Request:
        """Returns the request with what a local engine would add by itself: its model, sampling and system prompt."""
        if request.template or (request.score_prompt and request.messages is not None):
            raise RequestError("A server applies its own template, and scores only raw prompts.", code="unsupported")
        model = self._served.base if request.model == BASE else request.model or self.info.default
        if model is None:
            raise RequestError("The server does not say which model is the base.", "Name it with --model.")
        if self._served.is_llmctl:
            self.info.resolve(model)  # The server might let its default answer to any name.
        sampling = request.sampling_over(self._settings.sampling)
        if request.messages is None and not self._served.is_llmctl:
            sampling = sampling.over(Sampling(max_tokens=_RAW_TOKENS))
        if request.thinking is None and "enable_thinking" not in (request.template_args or {}):
            request = replace(request, thinking=self._settings.think)
        if request.messages:
            request = replace(request, messages=with_image_urls(self._with_system_prompt(request.messages)))
        return replace(request, model=model, sampling=sampling)

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with --strip-system and then --system applied."""
        if self._settings.strip_system:
            messages = [message for message in messages if not is_system(message)]
        if messages and self._settings.system is not None and not is_system(messages[0]):
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        return messages

    def _render(self, request: Request) -> Prompt:
        body = _body_with_reference(request) | {"return_prompt": True}
        reply = self._http.fetch_object(f"{self._http.root}/tokenize", body)
        return Prompt(reply["prompt"], reply["tokens"], reply["reference_tokens"])

    def _run(self, request: Request, stream: RemoteStream) -> None:
        """Runs a request once a slot is free. Whatever happens, its stream gets an end."""
        with self._slots:
            try:
                self._attempt_until_done(request, stream)
            except RequestError as error:
                # Without the default model, every row of a batch would fail in the same way.
                is_unserved = error.code == "model_not_found" and request.model == self.info.default
                stream.put(EngineGone(error.message, error.fix) if is_unserved else error)
            except LlmctlError as error:
                stream.put(error)
            except Exception:
                stream.put(self._http.not_openai())

    def _attempt_until_done(self, request: Request, stream: RemoteStream) -> None:
        """Runs a request, and tries it again, after a longer wait each time, while its failures may pass."""
        tries = 0
        answered_before = self._answered_count
        while not stream.done:
            try:
                self._attempt(request, stream)
                self._answered_count += 1
            except SilenceError:
                if stream.has_begun or not self._is_answering_others():
                    raise
                self._note(f"{self._http.root} is busy with other requests. Waiting.")
            except RetryableError as error:
                tries += 1
                others_got_through = self._answered_count != answered_before
                answered_before = self._answered_count
                if error.status == HTTPStatus.TOO_MANY_REQUESTS and others_got_through:
                    tries = min(tries, limits.URL_RETRIES)  # A rate limit that moves is no reason to give up.
                if not stream.rewind():
                    raise EngineGone(error.message) from error
                if tries > (limits.URL_WATCHED_RETRIES if stream.watched else limits.URL_RETRIES):
                    raise self._final_error(error, request, tries) from error
                self._note(f"{error.message} Trying again.")
                backoff = limits.URL_RETRY_SECONDS * 2 ** (tries - 1) * random.uniform(0.75, 1.25)
                stream.ended.wait(max(backoff, min(error.retry_after, limits.URL_RETRY_AFTER_SECONDS)))

    def _is_answering_others(self) -> bool:
        """Returns whether a silent server is only busy: llama-server and Ollama say nothing to a queued request."""
        was_heard = time.monotonic() - self._last_heard < self._http.silence_seconds
        return was_heard or has_busy_slots(self._http)

    def _final_error(self, error: RetryableError, request: Request, tries: int) -> LlmctlError:
        """Returns the error for a request whose tries have run out.

        If the server can answer something else, the request is at fault, and must not hold up its batch for ever.
        """
        if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            simple = Request(messages=[{"role": "user", "content": "Hi"}], sampling=Sampling(max_tokens=1))
            try:
                self._exchange(replace(simple, model=request.model), RemoteStream(""))
                return GenerationError(error.message, code=error.code)
            except LlmctlError:
                pass
        return EngineGone(error.message, f"Gave up after {tries} tries.")

    def _attempt(self, request: Request, stream: RemoteStream) -> None:
        """Makes one try at a request. A stream that nobody watches is marked stale if its model has been replaced."""
        run = self._generate if request.reference is None else self._score
        last_events = run(request, stream)
        if self._served.is_llmctl and not (stream.done or stream.watched):  # Asked last, to cover the whole answer.
            stream.stale = has_changed(self._http, self._served.info, request.model)
        stream.add(*last_events)

    def _generate(self, request: Request, stream: RemoteStream) -> list[Event]:
        """Generates an answer into the stream, and fills in its prompt. Returns the events that end it."""
        last_events = self._exchange(request, stream)
        if isinstance(request.prompt, str):
            stream.prompt = Prompt(request.prompt, [])
        elif self._served.is_llmctl and not stream.done:  # Asked last, so that the first token does not wait for it.
            stream.prompt = self._render(request)
        return last_events

    def _exchange(self, request: Request, stream: RemoteStream) -> list[Event]:
        """Posts a request, and adds its events to the stream as they come. The closing events are returned instead."""
        route = "completions" if request.messages is None else "chat/completions"
        reply = Reply(echoed=request.score_prompt)
        is_end_marked = False
        for chunk in self._http.chunks(f"{self._http.api}/{route}", body_of(request), stream):
            if chunk is None:
                is_end_marked = True
            events = list(reply.read(chunk)) if chunk else []
            if events:
                self._last_heard = time.monotonic()
                stream.add(*events)
        if not (is_end_marked or reply.reason):
            raise RetryableError(f"The connection to {self._http.root} was lost before the answer was whole.")
        return reply.close()

    def _score(self, request: Request, stream: RemoteStream) -> list[Event]:
        """Returns the events that score a request's reference.

        The server tokenises the reference as it would a trained answer, and then scores an echo of all the ids.
        """
        prompt = self._render(request)
        stream.prompt = prompt
        if has_images(request.messages):
            return self._score_with_images(request, prompt)
        ids = [*prompt.ids, *prompt.reference_ids]
        echo_request = Request(
            prompt=ids,
            model=request.model,
            sampling=Sampling(max_tokens=0),
            score_prompt=True,
            logprobs=request.logprobs,
            cache_salt=request.cache_salt,
        )
        echo_stream = RemoteStream("")
        echo_stream.add(*self._exchange(echo_request, echo_stream))
        echo = echo_stream.result()
        scores = _with_ids(echo.prompt_scores, ids)
        return [PromptScores(scores[len(prompt.ids) :]), Finish("length", echo.finish.usage)]

    def _score_with_images(self, request: Request, prompt: Prompt) -> list[Event]:
        """Scores a reference through llmctl's /score, since an echo of ids would say nothing of the images."""
        reply = Reply()
        events = reply.read(self._http.fetch_object(f"{self._http.root}/score", _body_with_reference(request)))
        scores = [event for event in events if isinstance(event, TokenScore)]
        return [PromptScores(_with_ids(scores, prompt.reference_ids)), *reply.close()]


def _with_ids(scores: list[TokenScore], ids: list[int]) -> tuple[TokenScore, ...]:
    """Returns the scores with their tokens' ids, which a reply does not give."""
    return tuple(replace(score, id=token_id) for score, token_id in zip(scores, ids, strict=True))


def _body_with_reference(request: Request) -> Json:
    return body_of(request) | {"reference": request.reference, "reference_calls": request.reference_calls}


def _refuse_llmctl_features(request: Request) -> None:
    """Raises if a request needs something that only llmctl's own server does."""
    if request.reference is not None:
        raise RequestError("This server cannot score a reference.", code="unsupported")
    if request.choices:  # Most servers would ignore the list, and none gives probabilities.
        raise RequestError("Only llmctl's server can hold an answer to choices.", code="unsupported")
    if request.regex is not None:
        raise RequestError("Only llmctl's server is known to hold an answer to a regex.", code="unsupported")


def _refuse_load_options(settings: Settings) -> None:
    """Raises if the settings have an option that only a load can follow."""
    for name in sorted(LOAD_OPTIONS):
        if getattr(settings, name) != getattr(Settings, name):
            message = f"{OPTIONS[name].flag} cannot apply with --url: the server has loaded its model already."
            raise UsageError(message, "Leave it out here, and give it to the server.")
