"""Small tokenizers of each usual kind, as `tokenizers` itself trains and saves them."""

import functools

from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
CORPUS = [
    "The quick brown fox doesn't jump over the lazy dog.",
    "A café in Zürich serves tea, and the tea is hot!",
    "the other brother, the mother, and their father",
]


def _template():
    ends = [("<s>", 1), ("</s>", 2)]
    return processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", ends)


def _trained(model, splitter, decoder, trainer, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoder
    tokenizer.train_from_iterator(
        CORPUS, trainer(special_tokens=SPECIAL, show_progress=False, **options)
    )
    return tokenizer


def _byte_level():
    """As GPT-2's, with no post-processor."""
    splitter, alphabet = splitters.ByteLevel(False), splitters.ByteLevel.alphabet()
    return _trained(
        models.BPE(), splitter, decoders.ByteLevel(), trainers.BpeTrainer, initial_alphabet=alphabet
    )


def _word_piece():
    """As BERT's."""
    tokenizer = _trained(
        models.WordPiece(unk_token="<unk>"),
        splitters.BertPreTokenizer(),
        decoders.WordPiece(),
        trainers.WordPieceTrainer,
    )
    tokenizer.normalizer, tokenizer.post_processor = normalizers.BertNormalizer(), _template()
    return tokenizer


def _unigram():
    """As XLM-R's."""
    tokenizer = _trained(
        models.Unigram(),
        splitters.Metaspace(),
        decoders.Metaspace(),
        trainers.UnigramTrainer,
        unk_token="<unk>",
    )
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    return tokenizer


def _byte_fallback():
    """As Llama 2's."""
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aeht", "▁t", "he"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("h", "e")], byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = _template()
    return tokenizer


KINDS = {
    "byte level": _byte_level,
    "word piece": _word_piece,
    "unigram": _unigram,
    "byte fallback": _byte_fallback,
}


@functools.cache
def tokenizer_json(kind):
    return KINDS[kind]().to_str(pretty=True)


def reference(kind):
    """A new one, whose settings the caller may change."""
    return Tokenizer.from_str(tokenizer_json(kind))
