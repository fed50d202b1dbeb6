"""Checks that a written file is the unmerged model: by its weights, and in the programs that will run it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import accumulate

import numpy as np

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.evaluate.against.ties import trimmed
from llmctl.export import exact
from llmctl.export.fidelity import Fidelity
from llmctl.export.gguf.programs import LlamaServer, Ollama
from llmctl.export.merged_weights import MergedModel
from llmctl.export.prompt import ExportPrompting
from llmctl.export.prompt_check import PictureTrial, ProgramTrial, as_sent, chats_to_compare, compare_prompts
from llmctl.export.questions import GreedyAnswer, Questions

PictureAsker = Callable[[LlamaServer | Ollama], PictureTrial]
ProgramStarter = Callable[[], AbstractContextManager[LlamaServer | Ollama]]


class FidelityMeter:
    """Measures models against the exactly merged one, along the unmerged model's answers."""

    def __init__(self, merged: MergedModel, answers: list[GreedyAnswer], reporter: Reporter) -> None:
        self._answers = answers
        self._reporter = reporter
        self._texts = [answer.inputs for answer in answers]
        ends = accumulate(map(len, self._texts))
        # The positions that predict the answers' tokens, counted through all the texts.
        self._wanted = np.concatenate(
            [np.arange(end - len(answer.ids), end) for end, answer in zip(ends, answers, strict=True)]
        )
        self._exact = self._states(merged, "Scoring the merged weights")

    def measure(self, model: MergedModel, label: str) -> Fidelity:
        states = self._states(model, label)
        targets = np.concatenate([answer.ids for answer in self._answers])
        with self._reporter.task("Comparing the scores"):
            divergence = exact.divergence(self._exact, states, targets)
        return Fidelity.from_tokens(self._answers, divergence.kl, divergence.agrees, divergence.logprobs)

    def _states(self, model: MergedModel, label: str) -> exact.HiddenStates:
        with self._reporter.task(label, len(model.architecture.layers), "layers") as advance:
            return exact.hidden_states(model, self._texts, self._wanted, advance)


class ProgramCheck:
    """Puts the questions to a program that runs the file. `added_start` is what it adds before a template's text."""

    def __init__(
        self,
        prompting: ExportPrompting,
        added_start: str,
        questions: Questions,
        answers: Sequence[GreedyAnswer],
        reporter: Reporter,
    ) -> None:

        self._prompting = prompting
        self._added_start = added_start
        self._max_answer_tokens = questions.max_answer_tokens
        self._reporter = reporter
        self._chats = chats_to_compare(prompting, questions)
        self._answered = [
            (as_sent(request, prompting).messages or [], answer.text)
            for request, answer in zip(questions.requests, answers, strict=True)
            if request.messages and not request.tools
        ]

    def run(
        self, name: str, start: ProgramStarter, *, takes_tools: bool = True, ask_picture: PictureAsker | None = None
    ) -> ProgramTrial:
        """Returns what the program made of the file. If it failed, the trial says how."""
        chats = [chat for chat in self._chats if takes_tools or not chat.tools]
        trial = ProgramTrial(name)
        try:
            with self._reporter.task(f"Trying it in {name}"), start() as program:
                with self._reporter.task(f"Comparing {name}'s prompts", len(chats), "prompts") as advance:
                    trial = compare_prompts(program, self._prompting, chats, self._added_start, advance)
                if trial.wrong_prompts or trial.error:
                    return trial
                trial = self._with_answers(trial, program)
                if ask_picture:
                    with self._reporter.task(f"Showing {name} a picture"):
                        trial = replace(trial, picture=ask_picture(program))
                return trial
        except LlmctlError as error:
            return replace(trial, error=error.message)

    def _with_answers(self, trial: ProgramTrial, program: LlamaServer | Ollama) -> ProgramTrial:
        """Returns the trial with a count of the program's greedy answers that equal llmctl's."""
        same = []
        with self._reporter.task(f"Asking {program.name}", len(self._answered), "prompts") as advance:
            for chat, ours in self._answered:
                theirs = program.answer(chat, self._max_answer_tokens)
                if theirs is not None:
                    same.append(is_same_answer(theirs, ours))
                advance(1)
        return replace(trial, answers=len(same), same_answers=sum(same))


def is_same_answer(first: str, second: str) -> bool:
    return trimmed(first) == trimmed(second)
