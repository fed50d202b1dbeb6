"""Heads in compare, merge, chat and the server."""

import json
import shutil

import pytest
import torch
from pytest import approx
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import llmctl
from support.cli import invoke, refusal
from support.heads import LABELS, Reference, chat, make_encoder, make_head, write_rows
from support.server import running_server

TEXTS = [f"{word} {'!' * count}" for word in ("Refund", "It crashed", "你好", "12345") for count in range(2)]
slow = pytest.mark.slow


def compared(file, *args):
    done = invoke("compare", "-i", file, "--json", "--dtype", "fp32", *args)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    return result, {model["model"]: model for model in result["models"]}


@pytest.mark.parametrize("spell", [int, LABELS.__getitem__])
def test_label_metrics(classifier, classifier_reference, tmp_path, spell):
    logits = torch.stack([classifier_reference.logits(text) for text in TEXTS])
    wanted = logits.argmax(-1)
    wanted[:2] = (wanted[:2] + 1) % 3
    rows = [{"text": text, "label": spell(int(label))} for text, label in zip(TEXTS, wanted, strict=True)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    outputs = ["--report", tmp_path / "report.html", "--rows", tmp_path / "rows.csv"]
    result, models = compared(file, "-a", classifier, "--target-accuracy", 0.1, *outputs)
    assert (result["task"], list(models), result["verdict"]["keep"]) == ("label", ["tickets"], "tickets")
    assert models["tickets"]["accuracy"] == 6 / 8
    assert models["tickets"]["loss"] == approx(torch.nn.functional.cross_entropy(logits, wanted).item(), abs=1e-4)
    assert models["tickets"]["per_label"].keys() <= set(LABELS)
    assert models["tickets"]["threshold"]["kept"] > 0


def test_a_head_and_a_model_that_writes_share_a_table(classifier, classifier_reference, tiny_adapter, tmp_path):
    rows = [{"text": text, "label": LABELS[classifier_reference.logits(text).argmax()]} for text in TEXTS[:4]]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    general = write_rows(tmp_path / "general.jsonl", [{"prompt": "Hi"}])
    flags = ["--choices", ",".join(LABELS), "--general", general]
    result, models = compared(file, "-a", classifier, "-a", f"writer={tiny_adapter}", *flags)
    assert models.keys() == {"base", "tickets", "writer"} and result["ranked_by"] == "accuracy"
    assert models["tickets"]["accuracy"] == 1 and models["writer"]["invalid_label"] == 0
    assert [model["loss"] for model in models.values()] == [None] * 3


def test_pairs(reward, reward_reference, tmp_path, cached_answers):
    rows = [{"chosen": chat("Hi", text), "rejected": chat("Hi", "No")} for text in TEXTS]
    margins = torch.cat(
        [reward_reference.logits(row["chosen"]) - reward_reference.logits(row["rejected"]) for row in rows]
    )
    file = write_rows(tmp_path / "rows.jsonl", rows)
    result, models = compared(file, "-a", reward, "--report", tmp_path / "report.html")
    assert result["task"] == "pair" and result["verdict"]["by"] == "pair_accuracy"
    assert models["judge"]["pair_accuracy"] == (margins > 0).float().mean().item()
    assert models["judge"]["loss"] == approx(-torch.nn.functional.logsigmoid(margins).mean().item(), abs=1e-4)
    assert compared(file, "-a", reward)[1] == models
    assert invoke("compare", "-i", file, "-a", reward).returncode == 0


def test_another_head_on_the_same_lora_is_not_answered_from_the_cache(classifier, tmp_path, cached_answers):
    from safetensors.torch import load_file, save_file

    run = shutil.copytree(classifier, tmp_path / "run")
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "Hi", "label": 0}])
    losses = [compared(file, "-a", run)[1]["run"]["loss"]]
    weights = load_file(run / "adapter_model.safetensors")
    weights["base_model.model.score.weight"] *= -1
    save_file(weights, run / "adapter_model.safetensors")
    losses.append(compared(file, "-a", run)[1]["run"]["loss"])
    facts = {"head_input": {"value": {"before": "Ticket: "}}}
    (run / "llmctl.json").write_text(json.dumps({"version": 1, "facts": facts}))
    losses.append(compared(file, "-a", run)[1]["run"]["loss"])
    assert len(set(losses)) == 3


def test_a_regression_and_several_labels(tiny_base, tmp_path):
    rater = make_head(tmp_path / "rater", tiny_base, 1)
    file = write_rows(tmp_path / "rows.jsonl", [{"text": text, "score": 2.5} for text in TEXTS])
    scores = torch.cat([Reference(tiny_base, rater, 1).logits(text) for text in TEXTS])
    assert compared(file, "-a", rater)[1]["rater"]["mean_error"] == approx((scores - 2.5).abs().mean().item(), abs=1e-4)

    tagger = make_head(tmp_path / "tagger", tiny_base, facts={"head_kind": "multi_label", "labels": LABELS})
    hot = [int(logit > 0) for logit in Reference(tiny_base, tagger).logits("Hi")]
    names = [label for label, is_on in zip(LABELS, hot, strict=True) if is_on]
    spellings = [hot, names, [1 - hot[0], *hot[1:]]]
    file = write_rows(tmp_path / "tags.jsonl", [{"text": "Hi", "labels": labels} for labels in spellings])
    figures = compared(file, "-a", tagger)[1]["tagger"]
    first_f1 = 2 * 2 / (2 + 3) if hot[0] else 0  # Two rows agree with it on the first label, and all on the others.
    assert figures["accuracy"] == approx(2 / 3)
    assert figures["macro_f1"] == approx((first_f1 + sum(hot[1:])) / (1 + sum(hot[1:])))
    assert invoke("compare", "-i", file, "-a", tagger, "--report", tmp_path / "report.html").returncode == 0
    assert refusal("compare", "-i", file, "-a", tagger, "-a", rater)[0] == "tasks_differ"


def test_labels_that_the_head_lacks_are_not_marked_wrong(classifier, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "Hi", "label": "spam"}])
    done = invoke("compare", "-i", file, "-a", classifier)
    assert done.returncode == 1 and "'spam'" in done.stderr and not done.stdout


def test_chat_classifies_each_message_alone(classifier, classifier_reference):
    done = invoke("chat", "-a", classifier, "--dtype", "fp32", input="\n".join(TEXTS[:3]))
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [LABELS[classifier_reference.logits(text).argmax()] for text in TEXTS[:3]]


def test_chat_scores_a_prompt_and_its_answer(reward, reward_reference):
    done = invoke("chat", "-a", reward, "--dtype", "fp32", input="Hi ||| Yes\nHi ||| a ||| b\n")
    expected = [reward_reference.logits(chat("Hi", answer)).item() for answer in ("Yes", "a ||| b")]
    assert list(map(float, done.stdout.split())) == approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["classifier", pytest.param("reward", marks=slow), pytest.param("bert", marks=slow)])
def test_merge(request, tiny_base, tmp_path, kind):
    if kind == "bert":
        base = make_encoder(tmp_path / "base")
        adapter = make_head(tmp_path / "run", base, target_modules=["query"], facts={"labels": LABELS})
        reference = Reference(base, adapter)
    else:
        adapter = request.getfixturevalue(kind)
        reference = request.getfixturevalue(f"{kind}_reference")
    (tmp_path / "rows.csv").write_text("text\nHi\n", encoding="utf-8")
    check = () if kind == "reward" else ("--check", tmp_path / "rows.csv")
    done = invoke("merge", "-a", adapter, "-o", tmp_path / "merged", *check)
    assert done.returncode == 0, done.stderr

    text = "Hi there<|im_end|>" if kind == "reward" else "Hi there"
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    logits = model(**AutoTokenizer.from_pretrained(tmp_path / "merged")(text, return_tensors="pt")).logits[0]
    assert logits.tolist() == approx(reference.logits(text).tolist(), abs=1e-4)
    with llmctl.load(model=tmp_path / "merged", dtype="fp32") as merged:
        if kind == "reward":
            assert merged.chat(chat("Hi", "Yes")).score == approx(reference.logits(chat("Hi", "Yes")).item(), abs=1e-4)
        else:
            assert list(model.config.id2label.values()) == LABELS
            expected = dict(zip(LABELS, reference.probabilities(text), strict=True))
            assert merged.chat(text).probabilities == approx(expected, abs=1e-4)


@slow
def test_the_server_and_its_clients(classifier, classifier_reference, reward, reward_reference, tmp_path):
    with running_server("-a", classifier, "-a", reward, "--dtype", "fp32", cwd=tmp_path) as server:
        reply = server.post("/classify", input=TEXTS[:2]).json()
        for text, entry in zip(TEXTS, reply["data"], strict=False):
            assert entry["probs"] == approx(classifier_reference.probabilities(text), abs=1e-4)
            assert (entry["label"], entry["num_classes"]) == (LABELS[entry["probs"].index(max(entry["probs"]))], 3)
        assert [entry["index"] for entry in reply["data"]] == [0, 1]
        expected = reward_reference.logits(chat("Hi", "Yes")).item()
        [entry] = server.post("/classify", model="judge", messages=chat("Hi", "Yes")).json()["data"]
        assert entry["score"] == approx(expected, abs=1e-4)
        for body in ({"model": "base", "input": "Hi"}, {"input": []}, {"input": ""}, {"input": [10**6]}, {}):
            assert server.post("/classify", **body).status_code == 400, body

        with llmctl.load(url=server.url) as model:
            assert model.chat(chat("Hi", "Yes"), model="judge").score == approx(expected, abs=1e-4)
            [answer] = model.generate([{"text": TEXTS[0]}])
            assert list(answer.probabilities.values()) == approx(reply["data"][0]["probs"])


@slow
def test_compare_through_a_server(reward, tmp_path):
    rows = [{"prompt": chat("Hi"), "chosen": text, "rejected": "No"} for text in TEXTS]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    with running_server("-a", reward, "--dtype", "fp32", cwd=tmp_path) as server:
        remote = llmctl.compare(input=file, url=server.url).to_json()["models"]
    [local] = compared(file, "-a", reward)[0]["models"]
    assert [(model["pair_accuracy"], model["loss"]) for model in remote] == [(local["pair_accuracy"], local["loss"])]


@slow
def test_watching_a_run(tiny_base, tmp_path):
    for step in (1, 2):
        checkpoint = make_head(tmp_path / "run" / f"checkpoint-{step}", tiny_base, seed=step)
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 2}))
    shutil.copytree(checkpoint, tmp_path / "run", dirs_exist_ok=True)
    file = write_rows(tmp_path / "rows.jsonl", [{"text": text, "label": len(text) % 3} for text in TEXTS])
    _, watched = compared(file, "--checkpoints", tmp_path / "run", "--watch", "--report", tmp_path / "report.html")
    _, at_once = compared(file, "--checkpoints", tmp_path / "run")
    assert watched.keys() == {"checkpoint-1", "checkpoint-2", "final"}
    assert all(watched[name]["loss"] == at_once[name]["loss"] for name in watched)
