"""Checks that a merged folder, as transformers reads it back, is the unmerged model with llmctl's prompts."""

import gc
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.precision import Precision
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json, Message, Request
from llmctl.export.fidelity import MAX_KL, Fidelity, wrong_merge
from llmctl.export.prompt import ExportPrompting
from llmctl.export.prompt_check import ProgramPrompt, ProgramTrial, chats_to_compare, compare_prompts
from llmctl.export.questions import GreedyAnswer, Questions
from llmctl.files.folders import read_json
from llmctl.plan import Plan
from llmctl.runners.hf.model import load_base
from llmctl.runners.hf.scoring import divergence, last_logprobs

_KL_NOISE = 1e-8  # A KL that fp32 arithmetic alone can give.
_MAX_KL_IN_FP32 = 1e-3  # Sums in another order give far less, unless they flip a token's choice of experts.


class MergeCheck:
    """Scores the unmerged model's answers with peft's model before merging, and with the folder afterwards."""

    def __init__(self, plan: Plan, answers: list[GreedyAnswer], reporter: Reporter) -> None:
        self._plan = plan
        self._answers = answers
        self._reporter = reporter
        self._unmerged: list[torch.Tensor] = []
        self._adapter_kl = 0.0  # How far the adapter moves the base. It is measured only for a 16-bit model.

    def score_unmerged(self, model: Any) -> None:
        """Scores the answers before merging. `model` is peft's, or a plain model if there is no adapter."""
        self._unmerged = self._logprobs(model, "Scoring the unmerged model")
        if self._plan.adapters and self._plan.precision.dtype != "fp32":
            with model.disable_adapter():
                self._adapter_kl = float(self._kl(self._logprobs(model, "Scoring the base")).mean())

    def measure(self, folder: Path) -> Fidelity:
        """Returns how far the folder is from the unmerged model. Raises if rounding cannot explain that."""
        dtype = self._plan.precision.dtype
        base = Base(resolved=str(folder), folder=folder, config=read_json(folder / "config.json"))
        gc.collect()  # The model that was merged makes room for this one.
        written = replace(self._plan.runner_config(), base=base, adapters=(), precision=Precision(dtype=dtype))
        merged = self._logprobs(load_base(written, self._reporter), "Scoring the folder")
        gc.collect()  # Windows cannot rename a folder whose files are mapped.
        agrees = [ours.argmax(-1) == theirs.argmax(-1) for ours, theirs in zip(self._unmerged, merged, strict=True)]
        logprobs = [rows[range(len(rows)), answer.ids] for rows, answer in zip(merged, self._answers, strict=True)]
        fidelity = Fidelity.from_tokens(
            self._answers, self._kl(merged).numpy(), torch.cat(agrees).numpy(), torch.cat(logprobs).numpy()
        )
        fidelity.refuse_wrong_merge()
        if fidelity.kl > (_MAX_KL_IN_FP32 if dtype == "fp32" else MAX_KL):
            raise wrong_merge(
                f"its KL from the unmerged model is {fidelity.kl:.3f}, which {dtype} does not account for"
            )
        return fidelity

    def share_lost(self, fidelity: Fidelity) -> float:
        """Returns the folder's KL as a share of the bare base's: 1 if rounding left nothing of the adapter."""
        return min(fidelity.kl / self._adapter_kl, 1) if self._adapter_kl > _KL_NOISE else 0

    def _logprobs(self, model: Any, label: str) -> list[torch.Tensor]:
        """Returns, for each answer, the log-probabilities of the whole vocabulary at each of its tokens."""
        scores = []
        with self._reporter.task(label, len(self._answers), "prompts") as advance:
            for answer in self._answers:
                scores.append(last_logprobs(model, answer.inputs, len(answer.ids)))
                advance(1)
        return scores

    def _kl(self, scores: list[torch.Tensor]) -> torch.Tensor:
        """Returns the KL of these scores from the unmerged model's, at each token of the answers."""
        return torch.cat([divergence(*pair) for pair in zip(self._unmerged, scores, strict=True)])


class _Transformers:
    """Makes prompts as a script on transformers would, from a merged folder."""

    name = "transformers"

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder = folder
        self._trust_remote_code = trust_remote_code

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=self._trust_remote_code)

    def as_received(self, request: Request) -> Request:
        return request

    def prompt(self, chat: list[Message], tools: list[Json] | None = None) -> ProgramPrompt:
        try:
            text = self._tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template is a program, and may refuse a chat in any way.
            raise LlmctlError(f"transformers could not prompt the model: {summary(error)}.") from error
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return ProgramPrompt(text, len(ids), ids)


def try_prompts(
    folder: Path, plan: Plan, prompting: ExportPrompting, questions: Questions, reporter: Reporter
) -> ProgramTrial:
    """Compares the prompts that transformers makes from the folder with llmctl's. Chats with tools are left out."""
    chats = [chat for chat in chats_to_compare(prompting, questions) if not chat.tools]
    with reporter.task("Comparing transformers' prompts", len(chats), "prompts") as advance:
        return compare_prompts(_Transformers(folder, plan.settings.trust_remote_code), prompting, chats, "", advance)
