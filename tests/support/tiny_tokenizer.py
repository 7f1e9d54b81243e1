"""A small tokenizer with a chat template, and chats for it."""

import json

import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from support import common

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TEXT = common.read_text(None)[:20_000] + " déjà vu, 你好" * 20


def make_tokenizer(is_byte_level=True, adds_bos=False):
    core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    else:  # As Llama 2's, it puts a space before the text.
        core.normalizer = normalizers.Prepend(" ")
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    options = {
        "special_tokens": ["<s>", "</s>"],
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    core.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=400, **options))
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **marks)


TOKENIZER = make_tokenizer()


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": x} for role, x in zip(roles, turns, strict=False)]
    return json.dumps({"messages": messages}, ensure_ascii=False)
