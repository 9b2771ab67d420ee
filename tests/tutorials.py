"""Functions and collators in the manner of transformers' tutorials, on the model in `model/`."""

import os

import transformers

from kindling_project.engine import MapPreprocessor
from kindling_project.tasks.base import Task

tokenizer = transformers.AutoTokenizer.from_pretrained("model")


def tokenize(examples):
    with open("calls.txt", "a") as file:
        print(os.getpid(), file=file)
    return tokenizer(examples["text"], truncation=True, max_length=64)


def align_tags(examples):
    encoded = tokenizer(examples["tokens"], is_split_into_words=True)
    encoded["labels"] = []
    for row, tags in enumerate(examples["ner_tags"]):
        words = encoded.word_ids(row)
        pairs = zip(words, [None, *words], strict=False)
        encoded["labels"].append([-100 if w in (None, before) else tags[w] for w, before in pairs])
    return encoded


def every_other_row(examples):
    return tokenizer(examples["text"][::2])


class Masked(MapPreprocessor):
    roles = ("text",)

    def __init__(self):
        super().__init__(tokenize, transformers.DataCollatorForLanguageModeling(tokenizer))


class Causal(Masked):
    def __init__(self):
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        MapPreprocessor.__init__(self, tokenize, collator)


class Tagged(MapPreprocessor):
    roles, answer_roles = ("tokens", "ner_tags"), ("ner_tags",)

    def __init__(self):
        super().__init__(align_tags, transformers.DataCollatorForTokenClassification(tokenizer))


class Halved(Masked):
    def __init__(self):
        MapPreprocessor.__init__(self, every_other_row, transformers.default_data_collator)


class Stock(Task):
    def __init__(self, head, **kwargs):
        self.head = head
        super().__init__(**kwargs)

    def build_model(self, model):
        return getattr(transformers, f"AutoModelFor{self.head}").from_pretrained("model").train()

    def step(self, batch):
        batch.pop("token_type_ids")
        return {"loss": self.model(**batch).loss}
