"""Images in generate, chat, compare, inspect-adapter and merge."""

import base64
import json
import shutil
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from safetensors.torch import load_file, save_file

from support.cli import invoke, refusal
from support.tiny import reference_model
from support.vision import AUTO, data_url, encoded, make_seeing_adapter, picture, processor_of, reference_scores, turn

A, B = "图 片/a.png", "图 片/b.png"
SHORT = ("--temperature", 0, "--max-tokens", 5, "--dtype", "fp32")
SLOT = "<|vision_start|><|image_pad|><|vision_end|>"
PART, WHAT = {"type": "image"}, {"type": "text", "text": "What?"}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def batch(lora, file, *options):
    done = invoke("generate", "-a", lora, "-i", file, "-o", "-", *SHORT, *options)
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]], done


def one(lora, *images, prompt="What?"):
    done = invoke(
        "generate", "-a", lora, *(x for image in images for x in ("--image", image)), prompt, "--json", *SHORT
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def user(content):
    return {"role": "user", "content": content}


def test_every_trainers_row_asks_the_same(lora, folder):
    expected, other = one(lora, folder / "data" / A), one(lora, folder / "data" / B)
    assert f"user\n{SLOT}What?" in expected["prompt"] and expected["text"] != other["text"]
    data, answer = base64.b64encode(encoded(picture(1))).decode(), {"role": "assistant", "content": "A cat."}
    rows = [
        {"messages": [user("<image>What?"), answer], "images": [A]},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": A.replace("/", "\\")},
        {"instruction": "<image>What?", "input": "", "output": "A cat.", "images": [A]},
        {"query": "What?", "response": "A cat.", "images": A},
        {"messages": [user([PART | {"text": None}, WHAT | {"image": None}])], "images": [{"bytes": data, "path": "x"}]},
        {"prompt": [user([PART, WHAT])], "completion": [answer], "image": {"bytes": None, "path": A}},
        {"messages": [user([PART | {"image": A}, WHAT])], "image": B},
        {"messages": [user([PART | {"path": str(folder / "data" / A)}, WHAT])]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": data_url(picture(1))}}, WHAT])]},
        {"question": "What?", "image": data},
    ]
    lines, done = batch(lora, write(folder / "data" / "rows.jsonl", *rows, {"question": "What?", "image": B}))
    assert [line.get("generation") for line in lines] == [expected] * len(rows) + [other], done.stderr
    assert "[a.png] What?" in done.stderr

    table = pyarrow.table({"question": ["What?"], "image": [{"bytes": encoded(picture(1)), "path": None}]})
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    (folder / "data" / "rows.csv").write_text(f'question,images\nWhat?,{A}\nWhat?,"[""{B}""]"\n', encoding="utf-8-sig")
    assert [line["generation"] for line in batch(lora, folder / "rows.parquet")[0]] == [expected]
    assert [line["generation"] for line in batch(lora, folder / "data" / "rows.csv")[0]] == [expected, other]


def test_tags_place_the_images_in_order(lora, folder):
    a, b = folder / "data" / A, folder / "data" / B
    answer = one(lora, a, b, prompt="Is <image> like <image>?")
    assert f"Is {SLOT} like {SLOT}?" in answer["prompt"]
    assert answer["text"] != one(lora, b, a, prompt="Is <image> like <image>?")["text"]


def test_a_bad_image_fails_its_own_row(lora, folder):
    (folder / "data" / "cut.png").write_bytes(encoded(picture())[:200])
    (folder / "data" / "words.png").write_text("Not found", encoding="utf-8")
    faults = {
        "gone.png": "gone.png does not exist",
        "cut.png": "cut.png is damaged",
        "words.png": "words.png is not a PNG",
        "图 片": "is not a file",
        "https://example.invalid/a.png": "does not fetch",
        "x" * 5000: "Cannot read the image",
    }
    rows = [{"prompt": "What?", "image": name} for name in faults]
    rows += [{"prompt": "<image><image>", "image": A}, {"text": "A cat.", "image": A}, {"prompt": "?", "audio": "a"}]
    lines, done = batch(lora, write(folder / "data" / "rows.jsonl", *rows, {"prompt": "Hi"}, rows[0] | {"image": A}))
    words = [*faults.values(), "a place for 2 images, and 1 given", "no question about it", "only text and images"]
    for line, expected in zip(lines, words, strict=False):
        assert expected in line["error"]["message"]
    assert done.returncode == 1 and [SLOT in line["generation"]["prompt"] for line in lines[-2:]] == [False, True]


def test_prompt_field_sends_an_image_only_where_it_gives_it_a_place(lora, folder):
    rows = write(folder / "data" / "rows.jsonl", {"image": A, "text": "A cat."})
    lines, done = batch(lora, rows, "--prompt-field", "text")
    assert SLOT not in lines[0]["generation"]["prompt"] and '"image" is not sent' in done.stderr
    lines, _ = batch(lora, rows, "--prompt-field", "{image}What?", "--reference-field", "text")
    assert lines[0]["generation"] == one(lora, folder / "data" / A)


def test_a_batch_resumes_only_with_the_same_images_and_sizes(lora, folder):
    run = shutil.copytree(lora, folder / "run")
    rows, output = write(folder / "data" / "rows.jsonl", *[{"prompt": "?", "image": x} for x in (A, B)]), folder / "o"
    command = ("generate", "-a", run, "-i", rows, "-o", output, *SHORT)
    assert invoke(*command).returncode == 0
    whole = output.read_bytes()
    output.write_bytes(whole.split(b"\n")[0] + b"\n")
    picture(9).save(folder / "data" / A)
    assert refusal(*command) == ("cannot_resume", "other_images")
    picture(1).save(folder / "data" / A)
    pixels = json.loads((lora.parent / "base" / "preprocessor_config.json").read_bytes())
    write(run / "preprocessor_config.json", pixels | {"image_mean": [0, 0, 0]})
    assert refusal(*command) == ("cannot_resume", "other_engine")
    (run / "preprocessor_config.json").unlink()
    assert invoke(*command).returncode == 0 and output.read_bytes() == whole


def test_faults_show_before_the_model_loads(tiny_adapter, folder):
    for options, words in [
        (("--image", "gone.png", "Hi"), "gone.png does not exist"),
        (("--image", folder / "data" / A, "Hi"), "reads no images: the base has no vision tower"),
        (("--image", folder / "data" / A, folder / "data" / B), "--image before each file"),
        (("--image", folder / "data" / A, folder / "data" / B, "Hi"), "--image before each file"),
        (("--image", "a.png", "--raw", "Hi"), "Leave out --raw"),
        (("--image", "a.png", "-i", "rows.jsonl"), '"images" key'),
    ]:
        done = invoke("generate", "-a", tiny_adapter, *options)
        assert done.returncode and words in done.stderr and not done.stdout


def test_text_on_a_vision_model_imports_no_more_than_before(lora):
    script = "import sys; from llmctl.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "generate", "-a", lora, "Hi", "--max-tokens", "1", "--json"]
    done = [subprocess.run(command, capture_output=True, check=True) for _ in range(2)][1]
    assert not {b"torch", b"transformers", b"PIL"} & set(done.stdout.split()) and b"left out" not in done.stderr


def test_chat_sends_saves_and_loads_images(lora, folder):
    script = ["/image gone.png", f"/image 'data/{B}'", "/image off", f"data/{A}".replace(" 片", "\\ 片")]
    script += [
        "What?",
        "And?",
        "/save saved/chat.jsonl",
        "/clear",
        "/load saved/chat.jsonl",
        "/undo",
        "/prompt",
        "/undo",
    ]
    done = invoke("chat", "-a", lora, *SHORT, input="\n".join(script), cwd=folder)
    [row] = map(json.loads, (folder / "saved" / "chat.jsonl").read_bytes().splitlines())
    assert row["images"] == [f"../data/{A}"] and "gone.png does not exist" in done.stderr
    assert [each["content"] for each in row["messages"][:3]] == [
        "<image>What?",
        one(lora, folder / "data" / A)["text"],
        "And?",
    ]
    assert f"{SLOT}What?" in done.stdout and "Took back: [a.png] What?" in done.stderr
    assert batch(lora, folder / "saved" / "chat.jsonl")[0][0]["generation"]["text"] == row["messages"][3]["content"]


def test_compare_gives_pefts_loss_and_shows_the_images(seeing, folder):
    base, lora = seeing("qwen3-vl")
    rows = write(
        folder / "data" / "rows.jsonl", *({"query": "What?", "response": "Cat", "images": [x]} for x in (A, B))
    )
    trained = write(folder / "data" / "train.jsonl", {"query": "<image>What?", "response": "Cat", "images": [B]})
    files = ("--report", folder / "r.html", "--rows", folder / "r.jsonl", "--trained-with", trained)
    done = invoke("compare", "-a", lora, "-i", rows, "--json", *SHORT, *files)
    assert done.returncode == 0, done.stderr
    result, processor = json.loads(done.stdout), processor_of(base)
    model, answer = reference_model(base, lora, auto=AUTO), processor.tokenizer.encode("Cat<|im_end|>")
    scores = [x for n in (1, 2) for x in reference_scores(model, processor, [turn(picture(n), "What?")], answer)[1]]
    losses = {each["model"]: each["loss"] for each in result["models"]}
    assert losses["lora"] == pytest.approx(-sum(scores) / len(scores), abs=1e-4) and result["rows_in_training"] == 1
    assert (folder / "r.html").read_text(encoding="utf-8").count('<img src="data:image/jpeg') == 2
    assert json.loads((folder / "r.jsonl").read_bytes().splitlines()[0])["prompt"] == "[a.png] What?"


@pytest.mark.parametrize(
    ("config", "words", "tokens"),
    [
        ("stage: sft\ntemplate: qwen3_vl_nothink\nimage_max_pixels: 1200", "at most 1,200 pixels, given in", 20),
        ("stage: sft\ntemplate: qwen3_vl_nothink", "at most 589,824 pixels, LLaMA-Factory's default", 54),
        ("tuner_type: lora\ntemplate: qwen3_vl\nmax_pixels: 800", "at most 800 pixels", 12),
        ("tuner_type: lora\ntemplate: qwen3_vl\nmodel_kwargs: {IMAGE_MAX_TOKEN_NUM: 108}", "at most 6,912 pixels", 108),
        ("base_model: x\nimage_size: 16", "16 x 16 pixels", 4),
    ],
)
def test_the_trainers_pixel_limits_apply_and_are_kept(seeing, folder, config, words, tokens):
    base, lora = seeing("qwen3-vl")
    run = shutil.copytree(lora, folder / "run")
    (folder / "train.yaml").write_text(f"model_name_or_path: {base}\n" * ("stage" in config) + config, encoding="utf-8")
    done = invoke("inspect-adapter", run, "--trained-with", folder / "train.yaml", "--save", env={"COLUMNS": 300})
    assert done.returncode == 0 and words in done.stdout, done.stdout
    picture(size=(400, 300)).save(folder / "large.png")
    answer = one(run, folder / "large.png")
    text = len(processor_of(base).tokenizer.encode(answer["prompt"])) - 1
    assert answer["usage"]["prompt_tokens"] - text == tokens


def test_inspect_says_what_will_run(lora, seeing, tmp_path):
    report = json.loads(invoke("inspect-adapter", lora, "--json").stdout)
    assert report["runner"] == "fast" and not report["images"]["second_copy"]
    assert report["images"]["tower_tensors"] == 20
    bare = shutil.copytree(lora.parent / "base", tmp_path / "base", ignore=shutil.ignore_patterns("*processor*"))
    shown = invoke("inspect-adapter", lora, "-m", bare, env={"COLUMNS": 300}).stdout
    assert "has no preprocessor_config.json" in shown and "20 image or audio tensors are left out" in shown


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4 small"])
def test_merge_keeps_the_tower_and_the_adapters_processor(seeing, folder, name):
    base, lora = seeing(name)
    run = shutil.copytree(lora, folder / "run")
    write(
        run / "preprocessor_config.json", json.loads((base / "preprocessor_config.json").read_bytes()) | {"resample": 0}
    )
    shutil.copy(base / "processor_config.json", run)
    done = invoke("merge", "-a", run, "-o", folder / "merged")
    assert done.returncode == 0, done.stderr
    processor, messages = processor_of(folder / "merged"), [turn(picture(size=(37, 23)), "What?")]
    merged, unmerged = (
        reference_scores(model, processor, messages, [70, 80, 90])[1]
        for model in (reference_model(folder / "merged", auto=AUTO), reference_model(base, lora, auto=AUTO))
    )
    assert processor.image_processor.resample == 0 and merged == pytest.approx(unmerged, abs=1e-3)


@pytest.mark.parametrize("images", [["https://example.invalid/a.png"], ["gone.png"], [None, 5]])
def test_training_rows_show_their_system_prompt_whatever_their_images(lora, tmp_path, images):
    messages = [{"role": "system", "content": "Read."}, user("<image>?"), {"role": "assistant", "content": "So"}]
    rows = write(tmp_path / "train.jsonl", {"messages": messages, "images": images})
    assert json.loads(invoke("inspect-adapter", lora, "--trained-with", rows, "--json").stdout)["system"] == "Read."


def test_a_lora_on_the_tower_alone_is_not_called_useless(lora, folder):
    adapter = make_seeing_adapter(folder / "tower", lora.parent / "base", target_modules=["qkv"])
    assert json.loads(invoke("inspect-adapter", adapter, "--json").stdout)["problems"] == []
    bare = json.loads(
        invoke("generate", "-m", lora.parent / "base", "--image", folder / "data" / A, "What?", "--json", *SHORT).stdout
    )
    assert one(adapter, folder / "data" / A)["text"] != bare["text"]


def test_a_processor_that_cannot_load_fails_only_the_rows_with_images(lora, folder):
    run = shutil.copytree(lora, folder / "run")
    write(run / "preprocessor_config.json", {"image_processor_type": "Gone"})
    lines, _ = batch(run, write(folder / "data" / "rows.jsonl", *[{"prompt": "?", "image": A}] * 2, {"prompt": "Hi"}))
    assert [line.get("error", {}).get("code") for line in lines] == ["images_unsupported", "images_unsupported", None]


def test_an_image_that_was_meant_and_is_not_sent_is_named(lora, folder):
    rows = [{"prompt": "<image>?"}, {"prompt": "?", "image_path": A}, {"prompt": "<image>?", "images": []}]
    lines, done = batch(lora, write(folder / "data" / "rows.jsonl", *rows))
    assert "the tag is sent as text" in done.stderr and '"image_path" seems to name images' in done.stderr
    assert ["generation" in line for line in lines] == [True, True, False]
    assert "the tag is sent as text" in invoke("generate", "-a", lora, "<image>?", *SHORT).stderr
    (folder / "only.csv").write_text(f"image\n{A}\n", encoding="utf-8")
    assert '"{image}Describe it."' in batch(lora, folder / "only.csv")[1].stderr


def test_a_copy_with_no_towers_weights_still_runs_text(lora, tmp_path):
    base = shutil.copytree(lora.parent / "base", tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file({key: x for key, x in tensors.items() if "visual" not in key}, base / "model.safetensors")
    command = ("generate", "-a", lora, "Hi", "--runner", "transformers", *SHORT)
    assert invoke(*command, "-m", base).stdout == invoke(*command).stdout != ""
