"""A head's outputs are those of transformers + peft, on the text and at the token that training used."""

import json
import shutil

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import llmctl
from llmctl.core.errors import LlmctlError
from support.cli import invoke, refusal
from support.families import make_family
from support.heads import LABELS, Reference, chat, make_encoder, make_head, write_rows
from support.tiny import make_adapter, make_tokenizer, reference_model

TEXTS = ["My card was charged twice.", "x", "The app crashes. " * 20]  # The last takes several steps.
EXACT = {"dtype": "fp32", "quant": "none"}
WEIGHTS = "adapter_model.safetensors"
slow = pytest.mark.slow


def close(expected):
    return approx(expected, abs=2e-4)


def batch(adapter, rows, tmp_path, *flags):
    file = write_rows(tmp_path / "rows.jsonl", rows)
    done = invoke("generate", "-a", adapter, "-i", file, "-o", "-", "--dtype", "fp32", *flags)
    assert done.returncode == 0, done.stderr + done.stdout
    return [json.loads(line)["generation"] for line in done.stdout.splitlines()]


def load_error(adapter, **options):
    with pytest.raises(LlmctlError) as caught:
        llmctl.load(adapter, **options)
    return caught.value.code


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_a_classifier_beside_a_model_that_writes(classifier, classifier_reference, tiny_adapter, runner):
    with llmctl.load([classifier, tiny_adapter], runner=runner, **EXACT) as model:
        answers = model.generate(TEXTS)
        assert model.chat("Hi", model=tiny_adapter.name, max_tokens=2, ignore_eos=True).probabilities is None
        again = model.chat(TEXTS[2])
    for text, answer in zip(TEXTS, answers, strict=True):
        expected = classifier_reference.probabilities(text)
        assert answer.probabilities == close(dict(zip(LABELS, expected, strict=True)))
        assert answer.text == LABELS[expected.index(max(expected))]
        assert answer.confidence == close(max(expected))
        assert (answer.finish.reason, answer.finish.usage.completion_tokens) == ("stop", 0)
    if runner == "fast":
        assert again.finish.usage.cached_tokens and again.probabilities == answers[2].probabilities


@slow
@pytest.mark.parametrize("runner", ["fast", "transformers"])
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "qwen3.5", "phi3", "smollm3", "mixtral moe"])
def test_families(tmp_path, family, runner):
    base = make_family(tmp_path / "base", family)
    adapter = make_head(tmp_path / "head", base)
    with llmctl.load(adapter, runner=runner, **EXACT) as model:
        answer = model.chat(TEXTS[2])
    assert list(answer.probabilities.values()) == close(Reference(base, adapter).probabilities(TEXTS[2]))


@slow
def test_a_qlora_runs_on_its_codes(tiny_base, classifier):
    reference = Reference(tiny_base, classifier)
    reference.model = reference_model(tiny_base, None, "nf4", auto=_WithThreeLabels)
    from peft import PeftModel

    reference.model = PeftModel.from_pretrained(reference.model, str(classifier)).eval()
    with llmctl.load(classifier, quant="nf4", runner="transformers", dtype="fp32") as model:
        assert list(model.chat(TEXTS[0]).probabilities.values()) == close(reference.probabilities(TEXTS[0]))
    with llmctl.load(classifier, quant="nf4", runner="fast") as model:  # It rounds activations to 8 bits.
        found = list(model.chat(TEXTS[0]).probabilities.values())
    assert found == approx(reference.probabilities(TEXTS[0]), abs=0.02)


class _WithThreeLabels:
    @staticmethod
    def from_pretrained(name, **options):
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=3, **options)


@pytest.mark.parametrize(
    "model_type", ["bert", *(pytest.param(name, marks=slow) for name in ("roberta", "distilbert", "modernbert"))]
)
def test_encoders(tmp_path, model_type):
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    options = {"auto": AutoModelForMaskedLM} | tokens if model_type == "modernbert" else {}
    base = make_encoder(tmp_path / "base", model_type, **options)
    targets = ["query", "value", "q_lin", "Wqkv"]
    heads = {
        make_head(tmp_path / f"head{outputs}", base, outputs, target_modules=targets): outputs for outputs in (3, 5)
    }
    text = "The app crashes. " * 10
    with llmctl.load(list(heads), **EXACT) as model:
        for adapter, outputs in heads.items():
            found = model.chat(text, model=adapter.name).probabilities
            assert list(found.values()) == close(Reference(base, adapter, outputs).probabilities(text))
        for prompt, name, code in [("Hi", "base", "unsupported"), ("x" * 199, None, "context_length_exceeded")]:
            with pytest.raises(LlmctlError) as caught:
                model.chat(prompt, model=name)
            assert caught.value.code == code


def test_a_pooler_that_nobody_saved_is_an_error(tmp_path):
    base = make_encoder(tmp_path / "base", auto=AutoModelForMaskedLM)  # That class has no pooler.
    assert load_error(make_head(tmp_path / "lost", base, target_modules=["query"])) == "head_not_saved"
    kept = make_head(tmp_path / "kept", base, target_modules=["query"], modules_to_save=["pooler"])
    with llmctl.load(kept, **EXACT) as model:
        assert list(model.chat("Hi").probabilities.values()) == close(Reference(base, kept).probabilities("Hi"))


@pytest.mark.parametrize("task_type", [None, "SEQ_CLS"])
def test_a_head_that_was_not_saved_is_an_error(tiny_base, tmp_path, task_type):
    adapter = make_head(tmp_path / "run", tiny_base, task_type=task_type, target_modules=["q_proj"])
    tensors = load_file(adapter / WEIGHTS)
    save_file({key: tensor for key, tensor in tensors.items() if "score" not in key}, adapter / WEIGHTS)
    assert load_error(adapter) == "head_not_saved"


def test_a_reward_trainers_run_with_no_head_is_an_error(tiny_adapter, reward, tmp_path):
    run = shutil.copytree(tiny_adapter, tmp_path / "run")
    shutil.copy(reward / "README.md", run)
    assert load_error(run) == "head_not_saved"


def test_axolotls_config_says_that_it_is_a_reward_model(tiny_base, tiny_adapter, tmp_path):
    config = tmp_path / "reward.yml"
    config.write_text(f"base_model: {tiny_base}\nreward_model: true\n")
    assert load_error(tiny_adapter, trained_with=config) == "head_not_saved"


def test_rows_of_bare_text_and_the_table(classifier, classifier_reference, tmp_path):
    texts = ["Refund me", "[INST] a [/INST] b"]
    answers = batch(classifier, [{"text": text} for text in texts], tmp_path, "--min-confidence", 0.5)
    for text, answer in zip(texts, answers, strict=True):
        assert list(answer["probabilities"].values()) == close(classifier_reference.probabilities(text))
        assert answer["needs_review"] == (answer["confidence"] < 0.5)


def test_a_reward_model_reads_rows_as_trl_does(reward, reward_reference, tmp_path):
    cases = [
        ({"messages": chat("Hi", "Hello")}, chat("Hi", "Hello")),
        ({"prompt": "Hi", "response": "Go away"}, chat("Hi", "Go away")),
        ({"chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")}, chat("Hi", "Yes")),
        ({"prompt": chat("Hi"), "chosen": chat("", "A")[1:], "rejected": chat("", "B")[1:]}, chat("Hi", "A")),
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " red"}, "The sky is blue<|im_end|>"),
        ({"chosen": "It is blue", "rejected": "It is red"}, "It is blue<|im_end|>"),
    ]
    answers = batch(reward, [row for row, _ in cases], tmp_path, "--table", tmp_path / "table.csv")
    assert [answer["score"] for answer in answers] == close([reward_reference.logits(text).item() for _, text in cases])
    assert all(float(answer["text"]) == close(answer["score"]) for answer in answers)
    assert '"score"' in (tmp_path / "table.csv").read_text("utf-8").splitlines()[0]
    assert refusal("generate", "-a", reward, "Hi")[0] == "no_answer"


def test_a_reward_model_of_plain_texts_never_reads_the_pair_mark(reward, reward_reference, tmp_path):
    rows = write_rows(tmp_path / "train.jsonl", [{"prompt": "The sky is", "chosen": " blue", "rejected": " red"}])
    with llmctl.load(reward, trained_with=rows, **EXACT) as model:
        scores = [model.chat(text).score for text in ("The sky is |||  blue", "The sky is blue")]
    assert scores == close([reward_reference.logits("The sky is blue<|im_end|>").item()] * 2)


def test_an_eos_that_is_not_the_pad_token_is_read(tiny_base, reward, tmp_path):
    run = shutil.copytree(reward, tmp_path / "run")
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(run)
    [answer] = batch(run, [{"text": "Fine"}], tmp_path)
    assert answer["score"] == close(Reference(tiny_base, run, 1, pad_token_id=0).logits("Fine<|im_end|>").item())


def test_llama_factorys_value_head(tiny_base, tmp_path):
    run = make_adapter(tmp_path / "run", tiny_base)
    config = tmp_path / "rm.yaml"
    config.write_text(f"model_name_or_path: {tiny_base}\nstage: rm\ntemplate: chatml\n")
    assert load_error(run, trained_with=config) == "head_not_saved"

    head = torch.nn.Linear(64, 1)
    save_file(
        {f"v_head.summary.{name}": value for name, value in head.state_dict().items()}, run / "value_head.safetensors"
    )
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    ids = AutoTokenizer.from_pretrained(tiny_base)(text, return_tensors="pt")["input_ids"]
    hidden = reference_model(tiny_base, run)(input_ids=ids, output_hidden_states=True).hidden_states[-1]
    with llmctl.load(run, trained_with=config, **EXACT) as model:
        assert model.chat(chat("Hi", "Hello")).score == close(head(hidden[0, -1]).item())

    assert invoke("merge", "-a", run, "--trained-with", config, "-o", tmp_path / "merged").returncode == 0
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert (merged(input_ids=ids).logits + head.bias).item() == close(head(hidden[0, -1]).item())

    config.write_text(config.read_text().replace("rm", "ppo"))
    with llmctl.load(run, trained_with=config) as model:
        assert model.chat("Hi", max_tokens=2).score is None


def test_ms_swifts_several_labels_at_once(tiny_base, tmp_path):
    run = make_head(tmp_path / "run", tiny_base, 4)
    settings = {"swift_version": "4.6.0", "template": "chatml", "task_type": "seq_cls", "num_labels": 4}
    (run / "args.json").write_text(json.dumps(settings | {"problem_type": "multi_label_classification"}))
    rows = [{"messages": chat("Hi"), "label": [0]}, {"messages": chat("Hi", "Hello"), "label": [1, 2]}]
    reference = Reference(tiny_base, run, 4)
    outputs = [reference.logits(chat("Hi"), add_generation_prompt=True), reference.logits(chat("Hi", "Hello"))]
    for answer, logits in zip(batch(run, rows, tmp_path), outputs, strict=True):
        assert list(answer["probabilities"].values()) == close(logits.sigmoid().tolist())
        assert answer["text"] == ", ".join(str(index) for index in range(4) if logits[index] > 0)


SCRIPT = """
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

names = ["sad", "calm", "glad"]
tokenizer = AutoTokenizer.from_pretrained(BASE)
model = AutoModelForSequenceClassification.from_pretrained(BASE, id2label={i: name for i, name in enumerate(names)})
model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="SEQ_CLS"))
rows = load_dataset("json", data_files="train.jsonl", split="train")
rows = rows.map(lambda row: tokenizer(f"Mood of: {row['text']}", truncation=True))
Trainer(model=model, args=TrainingArguments(output_dir="run"), train_dataset=rows).train()
"""


def test_the_script_gives_the_labels_and_the_wording(tiny_base, tmp_path):
    run = make_head(tmp_path / "run", tiny_base)
    (tmp_path / "train.py").write_text(SCRIPT.replace("BASE", repr(str(tiny_base))))
    write_rows(tmp_path / "train.jsonl", [{"text": "a", "label": number} for number in range(3)])
    with llmctl.load(run, **EXACT) as model:
        found = model.chat("Hi").probabilities
    expected = Reference(tiny_base, run).probabilities("Mood of: Hi")
    assert found == close(dict(zip(["sad", "calm", "glad"], expected, strict=True)))
    assert llmctl.inspect_adapter(run, save=True).report["setup"]["as_trained"]
    (tmp_path / "train.py").unlink()
    with llmctl.load(run, **EXACT) as model:
        assert model.chat("Hi").probabilities == found


def trained_by(script, tmp_path, base, rows, **lora):
    """Returns a run beside its script and its training rows."""
    (tmp_path / "train.py").write_text(script.replace("BASE", repr(str(base))))
    write_rows(tmp_path / "train.jsonl", rows)
    return make_head(tmp_path / "run", base, **lora)


def test_pairs_are_read_and_cut_as_the_tokenizer_does(tmp_path):
    base = make_encoder(tmp_path / "base")
    call = "tokenizer(row['Claim'], row['proof'], truncation=True, max_length=20), batched=True"
    script = SCRIPT.replace("""tokenizer(f"Mood of: {row['text']}", truncation=True)""", call)
    lengths = [(3, 4), (30, 4), (4, 30), (30, 31), (31, 30), (30, 30)]
    rows = [{"Claim": "a" * first, "proof": "b" * second, "label": 0} for first, second in lengths]
    run = trained_by(script, tmp_path, base, rows)
    reference = Reference(base, run)
    table = tmp_path / "rows.csv"
    table.write_text("Claim,proof\n" + "".join(f"{row['Claim']},{row['proof']}\n" for row in rows))
    done = invoke("generate", "-a", run, "-i", table, "-o", "-", "--dtype", "fp32")
    for row, line in zip(rows, done.stdout.splitlines(), strict=True):
        options = {"truncation": True, "max_length": 20, "return_token_type_ids": True, "return_tensors": "pt"}
        logits = reference.model(**reference.tokenizer(row["Claim"], row["proof"], **options)).logits[0]
        answer = json.loads(line)["generation"]
        assert list(answer["probabilities"].values()) == close(logits.softmax(-1).tolist())
        assert ("warning" in answer) == (row is not rows[0])
    assert refusal("generate", "-a", run, "Hi")[0] == "no_pair"


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_as_in_training(tiny_base, tmp_path, side):
    script = SCRIPT.replace("truncation=True", "max_length=12")
    script = script.replace("rows = load", f"tokenizer.truncation_side = {side!r}\nrows = load")
    run = trained_by(script, tmp_path, tiny_base, [{"text": "a", "label": 0}])
    reference = Reference(tiny_base, run)
    reference.tokenizer.truncation_side = side
    inputs = reference.tokenizer(f"Mood of: {TEXTS[0]}", truncation=True, max_length=12, return_tensors="pt")
    [answer] = batch(run, [{"text": TEXTS[0]}], tmp_path)
    assert list(answer["probabilities"].values()) == close(reference.model(**inputs).logits[0].softmax(-1).tolist())


@pytest.mark.parametrize(
    ("numbering", "labels", "is_guess"),
    [
        ("names = sorted(set(rows['topic']))", "abc", False),
        ("names = sorted(rows.to_pandas().topic.unique())", "abc", False),
        ("rows = rows.class_encode_column('topic')", "abc", False),
        ("rows = rows.map(lambda row: {'label': {'b': 0, 'c': 1, 'a': 2}[row['topic']]})", "bca", False),
        ("names = rows.unique('topic')", "cab", True),
        ("names = list(set(rows['topic']))", "012", False),
    ],
)
def test_labels_have_the_order_that_the_script_gave_them(tiny_base, tmp_path, numbering, labels, is_guess):
    script = SCRIPT.replace("id2label={i: name for i, name in enumerate(names)}", "num_labels=3")
    script = script.replace("rows = rows.map", f"{numbering}\nrows = rows.map")
    run = trained_by(script, tmp_path, tiny_base, [{"text": "Hi", "topic": name} for name in "cab"])
    report = llmctl.inspect_adapter(run).report
    assert report["head"]["labels"] == list(labels)
    assert (report["setup"]["head"]["status"] == "guessed") == is_guess


@pytest.mark.parametrize(
    ("rows", "labels", "is_guess"),
    [
        ([{"label": 2 - number, "label_text": name} for number, name in enumerate("abc")], ["c", "b", "a"], False),
        ([{"label": name} for name in "cab"], ["a", "b", "c"], True),
    ],
)
def test_the_rows_give_the_labels(classifier, tmp_path, rows, labels, is_guess):
    run = shutil.copytree(classifier, tmp_path / "run", ignore=shutil.ignore_patterns("llmctl.json"))
    file = write_rows(tmp_path / "train.jsonl", [row | {"text": "Hi"} for row in rows])
    report = llmctl.inspect_adapter(run, trained_with=file).report
    assert report["head"]["labels"] == labels
    assert (report["setup"]["head"]["status"] == "guessed") == is_guess


def test_given_rows_of_pairs_are_no_error_but_other_files_are(classifier, tmp_path):
    file = write_rows(tmp_path / "train.jsonl", [{"premise": "a", "hypothesis": "b", "label": 0}])
    assert llmctl.inspect_adapter(classifier, trained_with=file).report["head"]["input"]["is_pair"]
    (tmp_path / "notes.txt").write_text("Only words")
    assert load_error(classifier, trained_with=tmp_path / "notes.txt") == "bad_rows"


def test_what_a_head_cannot_do_is_refused(tiny_base, classifier, tmp_path):
    assert refusal("generate", "-a", classifier, "Hi", "--choices", "a,b")[0] == "unsupported"
    assert refusal("export", "-a", classifier, "-o", tmp_path / "a.gguf")[0] == "classifier"
    assert load_error(classifier, strength=0.5) == "not_scalable"
    assert load_error(make_head(tmp_path / "run", tiny_base, facts={"labels": ["a", "b"]})) == "wrong_labels"
    assert (
        load_error(make_head(tmp_path / "tagger", tiny_base, task_type="TOKEN_CLS", target_modules=["q_proj"]))
        == "classifier"
    )


def test_the_report_has_no_template_or_sampling(classifier):
    shown = invoke("inspect-adapter", classifier)
    labels = {line.split()[0] for line in shown.stdout.splitlines() if line.strip()}
    assert shown.returncode == 0 and {"Head", "Labels"} <= labels and not labels & {"Template", "Sampling", "Stops"}
