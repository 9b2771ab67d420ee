"""What the text tasks share. Only a project with a text task has this folder."""

from ..classification import hit_rates
from ..preprocessing.rows import list_column
from ..sources.folders import find_class_folders
from .chat import Piece, marked_tokens, show_learnt, split_chat
from .chat_forms import FORMS, chat_request, read_chat, turns_in
from .generation import PackedCausalModel, TextGenerator, perplexity
from .packed_model import PackedModel, enable_packing
from .packing import pack, pack_pairs, packed_positions, pad
from .passages import passage_readers
from .tagged_words import TaggedWords, entities, forward_in_parts
from .tokenizing import Tokenizing, load_tokenizer, references
from .translating import PackedTranslator

__all__ = [
    "FORMS",
    "PackedCausalModel",
    "PackedModel",
    "PackedTranslator",
    "Piece",
    "TaggedWords",
    "TextGenerator",
    "Tokenizing",
    "chat_request",
    "enable_packing",
    "entities",
    "find_class_folders",
    "forward_in_parts",
    "hit_rates",
    "list_column",
    "load_tokenizer",
    "marked_tokens",
    "pack",
    "pack_pairs",
    "packed_positions",
    "pad",
    "passage_readers",
    "perplexity",
    "read_chat",
    "references",
    "show_learnt",
    "split_chat",
    "turns_in",
]
