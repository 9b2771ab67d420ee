"""What the text tasks share. Only a project with a text task has this folder."""

from ..classification import hit_rates
from ..preparation.identities import hash_texts
from ..preprocessing.rows import list_column
from ..sources.folders import find_class_folders
from .chat import Piece, marked_tokens, show_learnt, split_chat
from .chat_forms import FORMS, chat_request, preference_request, read_chat, split_pair, turns_in
from .generation import PackedCausalModel, TextGenerator, perplexity
from .long_rows import ContinueTexts, end_of_whole_turns, is_continued, text_numbers
from .packed_model import PackedModel, enable_packing
from .packing import pack, pack_pairs, packed_positions, pad
from .passages import passage_readers
from .retrieval import rank_passages
from .sampling import Sampling
from .sentence_models import save_sentence_settings, sentence_length, sentence_settings
from .squad import find_squad
from .tagged_words import TaggedWords, entities, forward_in_parts
from .tokenizing import Tokenizing, load_tokenizer, references
from .translating import PackedTranslator

__all__ = [
    "FORMS",
    "ContinueTexts",
    "PackedCausalModel",
    "PackedModel",
    "PackedTranslator",
    "Piece",
    "Sampling",
    "TaggedWords",
    "TextGenerator",
    "Tokenizing",
    "chat_request",
    "enable_packing",
    "end_of_whole_turns",
    "entities",
    "find_class_folders",
    "find_squad",
    "forward_in_parts",
    "hash_texts",
    "hit_rates",
    "is_continued",
    "list_column",
    "load_tokenizer",
    "marked_tokens",
    "pack",
    "pack_pairs",
    "packed_positions",
    "pad",
    "passage_readers",
    "perplexity",
    "preference_request",
    "rank_passages",
    "read_chat",
    "references",
    "save_sentence_settings",
    "sentence_length",
    "sentence_settings",
    "show_learnt",
    "split_chat",
    "split_pair",
    "text_numbers",
    "turns_in",
]
