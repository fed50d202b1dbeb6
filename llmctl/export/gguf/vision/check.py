"""Checks that a written tower is the unmerged one: by what it makes of a picture, and in the programs that run it."""

import io
import math
import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFilter

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.core.reporter import Reporter
from llmctl.core.request import Message, Request
from llmctl.export.fidelity import MAX_RUNNER_GAP, wrong_merge
from llmctl.export.gguf.check import is_same_answer
from llmctl.export.gguf.programs import LlamaServer, Ollama
from llmctl.export.gguf.vision.mmproj import Mmproj
from llmctl.export.gguf.vision.template import MARKER_END, MARKER_START
from llmctl.export.merged_tower import MergedTower
from llmctl.export.prompt import ExportPrompting
from llmctl.export.prompt_check import PictureTrial, text_difference, wrong_prompts
from llmctl.export.questions import GreedyAnswer
from llmctl.files.images import Image
from llmctl.plan import Plan
from llmctl.prompts.messages import read_chat
from llmctl.prompts.resizing import resized
from llmctl.runners.fast.support import has_kernels
from llmctl.runners.tower.tower import Tower

QUESTION = "What is in this picture?"
# Errors of the tower's output, as shares of that output's size. Rounding to F16 costs about a thousandth.
_MAX_ERROR = 0.1
_ROUNDING_ERROR = 0.01
_LEAST_KEPT_EFFECT = 0.5
_IN_ASCII = r"[ -~\n]+"
_MARKER = re.compile(f"{MARKER_START}\\w*?{MARKER_END}")


def draw_picture(size: tuple[int, int]) -> PIL.Image.Image:
    """Returns a picture of three coloured shapes. It is blurred, so that every way of resizing it gives the same."""
    picture = PIL.Image.new("RGB", (256, 256), (240, 235, 220))
    pen = ImageDraw.Draw(picture)
    pen.ellipse((20, 20, 120, 120), (220, 30, 30))
    pen.rectangle((140, 60, 230, 150), (30, 60, 200))
    pen.polygon([(40, 235), (105, 140), (170, 235)], (30, 150, 60))
    return picture.filter(ImageFilter.GaussianBlur(2)).resize(size, PIL.Image.Resampling.BICUBIC)


def _as_png(picture: PIL.Image.Image) -> Image:
    picture.save(stream := io.BytesIO(), "PNG")
    return Image(stream.getvalue())


def _chat_about(image: Image) -> list[Message]:
    parts = [{"type": "image_url", "image_url": {"url": image.url()}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


class PictureCheck:
    """Asks about one picture. Each method raises if it finds the tower or the picture's place in the prompt wrong."""

    def __init__(self, plan: Plan, mmproj: Mmproj, prompting: ExportPrompting, reporter: Reporter) -> None:
        self._plan = plan
        self._mmproj = mmproj
        self._prompting = prompting
        self._reporter = reporter
        picture = draw_picture(mmproj.sizing.check_picture)
        self._request = Request(messages=_chat_about(_as_png(picture)))
        self.prompt = prompting.prompter.render(self._request)
        # The answer that llama-server is to score has to be of tokens that are whole characters.
        self.requests = [self._request, replace(self._request, regex=_IN_ASCII)]
        self._sent = _as_png(resized(picture, mmproj.resize))  # A program does none of the trainer's resizing.

    def measure_file(self, path: Path) -> float:
        """Returns how far the file's tower is from the unmerged one on the picture, as a share of that one's output."""
        runner = self._plan.runner_config()
        exactly = replace(runner, device="cpu", precision=replace(runner.precision, dtype="fp32"))
        with self._reporter.task("Comparing the towers"):
            tower = Tower(exactly, in_torch=not has_kernels())
            try:
                return self._compare_towers(tower, _as_adapter(self._mmproj.read_back(path), path))
            finally:
                tower.close()

    def _compare_towers(self, tower: Tower, written_tower: Adapter) -> float:
        adapter = next(iter(self._plan.adapters), None)
        if adapter:
            tower.add_adapter("unmerged", adapter)
        unmerged = self._features(tower, "unmerged" if adapter else None)
        tower.remove_adapter("unmerged")
        tower.add_adapter("written", written_tower)
        written = self._features(tower, "written")
        size = float(np.linalg.norm(unmerged))
        error = float(np.linalg.norm(written - unmerged)) / size
        if not error <= _MAX_ERROR:  # It may be NaN.
            raise wrong_merge(f"its tower's output is {error:.0%} from the unmerged adapter's")
        if error > _ROUNDING_ERROR:  # A weak adapter could be missing altogether.
            base = self._features(tower, None)
            effect = unmerged - base
            is_measurable = np.linalg.norm(effect) > _ROUNDING_ERROR * size
            if is_measurable and (written - base) @ effect < _LEAST_KEPT_EFFECT * (effect @ effect):
                raise wrong_merge("its tower's output is nearer to the base's than to the unmerged adapter's")
        return error

    def _features(self, tower: Tower, adapter: str | None) -> np.ndarray:
        """Returns all that a version of the tower gives the language model for the picture, as one vector."""
        (image,) = self._prompting.prompter.images(read_chat(self._request), self.prompt)
        steps = tower.encode(image, adapter)
        try:
            while True:
                next(steps)
        except StopIteration as finished:
            arrays = [finished.value.embeddings, *finished.value.deepstack]
        return np.concatenate([np.asarray(array, np.float64).ravel() for array in arrays])

    def try_in(self, program: LlamaServer | Ollama, answers: list[GreedyAnswer], added_start: str) -> PictureTrial:
        """Returns what a program makes of the picture, given llmctl's `answers` to this check's `requests`.

        `added_start` is what the program adds before a template's text.
        """
        ours, in_ascii = answers
        our_tokens = len(ours.prompt_ids)
        if isinstance(program, Ollama):
            tokens, answer = program.answer_about(self._sent, QUESTION, len(ours.ids))
            return PictureTrial(tokens, our_tokens, is_same_answer(answer, ours.text))
        chat = _chat_about(self._sent)
        text = program.prompt_text(chat)
        scored_ids = list(takewhile(self._can_be_scored, in_ascii.ids))
        tokens, logprobs = program.score(text, self._sent, scored_ids)
        gaps = [abs(theirs - our) for theirs, our in zip(logprobs, in_ascii.logprobs, strict=False)]
        return PictureTrial(
            tokens,
            our_tokens,
            is_same_answer(program.answer(chat, len(ours.ids)) or "", ours.text),
            gap=float(np.mean(gaps)) if gaps else None,
            difference=self._difference(text.removeprefix(added_start), added_start),
        )

    def _can_be_scored(self, token: int) -> bool:
        ending = self._prompting.ending
        is_text = token not in ending.hidden and token not in ending.ids
        return is_text and self._prompting.tokenizer.piece(token).isascii()

    def judge(self, program: str, trial: PictureTrial, file_kl: float) -> None:
        """Raises if a program's result is further from llmctl's than rounding and its known limits explain."""
        if trial.difference:
            raise wrong_prompts(f"In {program}, a picture's prompt is not llmctl's: {trial.difference}")
        if trial.tokens != trial.llmctl_tokens:
            counts = f"{trial.tokens:,} tokens where llmctl's has {trial.llmctl_tokens:,}"
            self._reporter.warn(f"In {program}, a picture's prompt has {counts}, so answers about images may differ.")
            return
        # A type that costs so many nats of KL moves a log-probability by about the root of twice that.
        if trial.gap is None or trial.gap <= MAX_RUNNER_GAP + 2 * math.sqrt(file_kl):
            return
        evidence = f"in {program}, its scores for a picture are {trial.gap:.2f} nats a token from llmctl's"
        limit = self._mmproj.projector.limit
        if not limit:
            raise wrong_merge(evidence)
        self._reporter.warn(f"The tower's weights are right, but {evidence}. {limit}")

    def _difference(self, theirs: str, added_start: str) -> str | None:
        """Describes how a program's prompt differs from llmctl's; None if the picture has the same text around it."""
        projector = self._mmproj.projector
        padded = projector.padding + projector.placeholder + projector.padding
        wanted = self.prompt.text.removeprefix(added_start).replace(projector.placeholder, padded)
        written = _MARKER.sub(projector.placeholder, theirs)
        return None if written == wanted else text_difference(wanted, written)


def _as_adapter(tower: MergedTower, path: Path) -> Adapter:
    """Returns an adapter that replaces every tensor of a tower, as one does that trained the tower whole."""
    tensors = {keys.PREFIX + key: tensor for key, tensor in tower.tensors.items()}
    return Adapter(name=path.name, path=path, format="peft", config={"peft_type": "LORA"}, tensors=tensors, digest="")
