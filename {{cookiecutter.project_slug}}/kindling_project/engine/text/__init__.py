"""What the text tasks share. Only a project with a text task has this folder."""

from ..classification import hit_rates
from ..preprocessing.rows import list_column
from ..sources.folders import find_class_folders
from .chat import Piece, read_messages, split_chat
from .generation import PackedCausalModel, TextGenerator, perplexity
from .packed_model import PackedModel, enable_packing
from .packing import pack, packed_positions, pad
from .passages import passage_readers
from .tagged_words import TaggedWords, entities, forward_in_parts
from .tokenizing import Tokenizing, load_tokenizer, references

__all__ = [
    "PackedCausalModel",
    "PackedModel",
    "Piece",
    "TaggedWords",
    "TextGenerator",
    "Tokenizing",
    "enable_packing",
    "entities",
    "find_class_folders",
    "forward_in_parts",
    "hit_rates",
    "list_column",
    "load_tokenizer",
    "pack",
    "packed_positions",
    "pad",
    "passage_readers",
    "perplexity",
    "read_messages",
    "references",
    "split_chat",
]
