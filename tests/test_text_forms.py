"""Tagged words and chats are read alike from every form that their tools write."""

import json

import numpy as np
import pandas as pd
import pytest
from reading import shown, write_lines
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from kindling_project.engine import UserError
from kindling_project.engine.text import entities
from tests import tiny
from tests.harness import write_csv


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("encoder"))


def random_sentences(seed):
    generator = np.random.default_rng(seed)
    words = ["Ana", "Oslo", "left", "the", "#tag", "7", "NA", "O", ","]
    shapes = [["O"], ["O"], ["B-PER"], ["B-LOC", "I-LOC"]]
    sentences = []
    for number in range(12):
        tags = ["B-PER", *(tag for n in generator.integers(4, size=3) for tag in shapes[n]), "O"]
        sentences.append(([f"w{number}", *generator.choice(words, len(tags) - 1).tolist()], tags))
    return sentences


def conll(line, header=""):
    def write(path, sentences):
        blocks = [
            header + "\n".join(line(n, *pair) for n, pair in enumerate(zip(*each, strict=True), 1))
            for each in sentences
        ]
        path.write_text("\n\n".join(blocks) + "\n")

    return write


def with_spans(record):
    def write(path, sentences):
        rows = []
        for words, tags in sentences:
            starts = np.cumsum([2, *(len(word) + 1 for word in words)]).tolist()
            spans = [(starts[a], starts[b + 1] - 1, kind) for kind, a, b in entities(tags)]
            rows.append(record("  " + " ".join(words), spans))
        write_lines(path, rows)

    return write


def label_studio(text, spans):
    results = [{"value": {"start": a, "end": b, "labels": [kind]}} for a, b, kind in spans]
    cancelled = {"result": [], "was_cancelled": True}
    return {"data": {"text": text}, "annotations": [cancelled, {"result": results}]}


def one_word_a_row(path, sentences):
    rows = [
        ("" if place else f"Sentence: {number}", word, tag)
        for number, each in enumerate(sentences)
        for place, (word, tag) in enumerate(zip(*each, strict=True))
    ]
    write_csv(path, [("Sentence #", "text", "label"), *rows])


def saved_by_pandas(convert):
    def write(path, sentences):
        rows = [list(map(convert, each)) for each in sentences]
        pd.DataFrame(rows, columns=["text", "label"]).to_csv(path)

    return write


def suffixed(tag):
    return tag if tag == "O" else f"{tag[2:]}-{tag[0]}"


TAG_FORMS = {
    "numbered.conll": conll(lambda n, word, tag: f"{n} {word} X {tag}"),
    "first.bio": conll(lambda n, word, tag: f"{tag}\t{word}"),
    "comment.conll": conll(lambda n, word, tag: f"{word} _ _ {tag}", "# id a0\tdomain=en\n"),
    "a.conllu": conll(
        lambda n, word, tag: f"{n}\t{word}\t_\t{tag}" + "\t_" * 6, "# newdoc id = d\n# text = A b\n"
    ),
    "zero.conll": conll(lambda n, word, tag: f"{word}\t{'0' if tag == 'O' else tag}"),
    "underscore.conll": conll(lambda n, word, tag: f"{word}\t{tag.replace('-', '_')}"),
    "suffix.conll": conll(lambda n, word, tag: f"{word}\t{suffixed(tag)}"),
    "two.tsv": conll(lambda n, word, tag: f"{word}\t{tag}"),
    "rows.csv": one_word_a_row,
    "lists.csv": saved_by_pandas(list),
    "arrays.csv": saved_by_pandas(np.array),
    "doccano.jsonl": with_spans(lambda text, spans: {"text": text, "label": spans}),
    "spacy.jsonl": with_spans(lambda text, spans: [text, {"entities": spans}]),
    "studio.json": with_spans(label_studio),
}


@pytest.mark.parametrize("name", TAG_FORMS)
@pytest.mark.parametrize("seed", range(2))
def test_tagged_words_come_back(tmp_path, encoder, name, seed):
    sentences, path = random_sentences(seed), tmp_path / name
    TAG_FORMS[name](path, sentences)
    if name == "spacy.jsonl":
        path.write_text(json.dumps(list(map(json.loads, path.read_text().splitlines()))))
    examples = shown("token_classification", path, model=encoder)
    assert [(row["words"], row["tags"]) for row in examples] == sentences


def test_bare_tags_make_the_entities_that_seqeval_finds():
    assert list(entities(list("BIIOB"))) == [("_", 0, 2), ("_", 4, 4)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("1 2 3", f"O B-{n} O") for n in range(3)], "count 1, 2, 3"),
        ([(f"a{n} b", "[O B-PER]") for n in range(3)], "brackets or quotes"),
        ([(f"w{n}", ["O", "B-PER"][n % 2]) for n in range(12)], "Every sentence has one word"),
        ([("NOUN VERB", f"dog{n} runs") for n in range(20)], "swapped"),
    ],
)
def test_misread_tags_stop_the_run(tmp_path, encoder, rows, message):
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *rows])
    with pytest.raises(UserError, match=message):
        shown("token_classification", path, model=encoder)


TURN = (
    "<{{ m.role }}>{{ CONTENT }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}"
    "{% endfor %}<end>\n"
)
CHAT = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}" + TURN + "{% endfor %}"
)
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATES = {
    "plain": CHAT.replace("CONTENT", "m.content") + PROMPT,
    "ends with a token": CHAT.replace("CONTENT", "m.content")
    + PROMPT.replace("{% endif", "{% else %}<eos>{% endif"),
    "thinks in the last turn": CHAT.replace(
        "CONTENT", "('<think>' if loop.last and m.role == 'assistant' else '') + m.content"
    )
    + PROMPT,
    "no tools": "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}" + PROMPT,
    "none": None,
}


def byte_tokenizer(folder, template):
    """It has a token for each byte, so decoding gives back exactly what was encoded."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("gpt2").save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return tokenizer


def random_chat(seed):
    generator = np.random.default_rng(seed)
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(3):
        messages.append({"role": "user", "content": f"  Ask {generator.integers(99)}\n"})
        if number == seed % 2:
            arguments = {"seats": 3, "price": 2.5} if seed % 2 else {"city": "Oslo"}
            call = {"type": "function", "function": {"name": "book", "arguments": arguments}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": "7"})
        messages.append({"role": "assistant", "content": f"Say {generator.integers(99)}"})
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "book"}}]}


def as_openai(chat):
    chat = json.loads(json.dumps(chat))
    for message in chat["messages"]:
        message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = None
    return chat


def as_sharegpt(chat):
    names = {"user": "human", "assistant": "gpt", "tool": "observation"}
    turns = [
        {"from": "function_call", "value": json.dumps(each["tool_calls"][0]["function"])}
        if "tool_calls" in each
        else {"from": names[each["role"]], "value": each["content"]}
        for each in chat["messages"][1:]
    ]
    return {"conversations": turns, "system": "Be brief.", "tools": '[{"name": "book"}]'}


CHAT_FORMS = {
    "a.jsonl": write_lines,
    "openai.jsonl": lambda path, chats: write_lines(path, map(as_openai, chats)),
    "sharegpt.jsonl": lambda path, chats: write_lines(path, map(as_sharegpt, chats)),
    "a.parquet": lambda path, chats: pd.DataFrame(chats).to_parquet(path),
    "a.csv": lambda path, chats: pd.DataFrame(chats).to_csv(path, index=False),
}


@pytest.mark.parametrize("name", CHAT_FORMS)
@pytest.mark.parametrize("template", list(TEMPLATES)[:3])
def test_a_chat_is_the_templates_text_with_every_answer_learnt(tmp_path, name, template):
    tokenizer, chats = (
        byte_tokenizer(tmp_path / "model", template),
        list(map(random_chat, range(4))),
    )
    CHAT_FORMS[name](tmp_path / name, chats)
    examples = shown("causal_lm", tmp_path / name, model=tmp_path / "model")
    for example, chat in zip(examples, chats, strict=True):
        text = tokenizer.apply_chat_template(chat["messages"], tools=chat["tools"], tokenize=False)
        assert example["text"] == text
        expected = [
            (each["content"] or json.dumps(each["tool_calls"][0]["function"])) + "<end>\n"
            for each in chat["messages"]
            if each["role"] == "assistant"
        ]
        learnt = [each.removeprefix("<think>").removesuffix("<eos>") for each in example["learnt"]]
        assert learnt == expected


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.mark.parametrize(
    ("template", "row", "options", "context", "learnt"),
    [
        (
            "none",
            {"prompt": "def f():\n", "response": "  pass\n"},
            [],
            "def f():\n",
            "  pass\n<eos>",
        ),
        ("none", {"instruction": "Add", "input": "4", "output": "5"}, [], "Add\n\n4\n", "5<eos>"),
        (
            "plain",
            {"prompt": [user("A"), assistant("B"), user("C")], "completion": [assistant("D")]},
            [],
            "<user>A<end>\n<assistant>B<end>\n<user>C<end>\n<assistant>",
            "D<end>\n",
        ),
        (
            "plain",
            {"messages": [user("A"), assistant("B", weight=0), assistant("C", weight=1)]},
            [],
            "<user>A<end>\n<assistant>B<end>\n<assistant>",
            "C<end>\n",
        ),
        (
            "plain",
            {"q": "A", "a": "B", "messages": [user("other"), assistant("OTHER")]},
            ["data.columns.prompt=q", "data.columns.response=a"],
            "<user>A<end>\n<assistant>",
            "B<end>\n",
        ),
    ],
)
def test_only_the_meant_answer_is_learnt(tmp_path, template, row, options, context, learnt):
    byte_tokenizer(tmp_path / "model", template)
    path = write_lines(tmp_path / "a.jsonl", [row])
    [example] = shown("causal_lm", path, *options, model=tmp_path / "model")
    assert (example["text"], example["learnt"]) == (context + learnt, [learnt])


@pytest.mark.parametrize(
    ("chat", "message"),
    [(random_chat(0), "drops tool calls"), ({"messages": [user("A"), assistant(" ")]}, "is empty")],
)
def test_a_turn_that_would_be_learnt_as_empty_is_refused(tmp_path, chat, message):
    byte_tokenizer(tmp_path / "model", "no tools")
    with pytest.raises(UserError, match=message):
        shown("causal_lm", write_lines(tmp_path / "a.jsonl", [chat]), model=tmp_path / "model")
