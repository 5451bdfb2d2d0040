"""Every setting that the installed libraries read is listed as honoured, harmless or refused.

When a newer library fails one of these, read what the key does, and add it to the right list in
src/model/files/known_keys.cpp or in the family's file.
"""

import fnmatch
import inspect
import re

import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import modeling_rope_utils, tokenization_utils_base

from regard import _core

LISTS = _core.known_keys()
FAMILIES = [name for name in LISTS if name in transformers.CONFIG_MAPPING]


def unlisted(keys, *lists):
    assert keys
    words = [x.partition("=")[0] for name in lists for part in LISTS[name] for x in part.split()]
    return {key for key in keys if not any(fnmatch.fnmatchcase(key, word) for word in words)}


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "args", "kwargs"}


def read_by(pattern, *sources):
    return {key for source in sources for key in re.findall(pattern, inspect.getsource(source))}


def test_no_key_is_in_two_parts_of_a_list():
    assert len(FAMILIES) >= 6
    for parts in LISTS.values():
        words = [word.partition("=")[0] for part in parts for word in part.split()]
        assert len(words) == len(set(words))


@pytest.mark.parametrize("family", FAMILIES)
def test_config(family):
    kind = transformers.CONFIG_MAPPING[family]
    keys = {*kind().to_dict(), *parameters(kind), *kind.attribute_map}
    model = inspect.getmodule(transformers.MODEL_MAPPING[kind])
    keys |= read_by(r"""(?:\bconfig\.|getattr\((?:self\.)?config, ")([a-z_]+)\b(?!\()""", model)
    assert not unlisted(keys, "config.json", family, "generation_config.json")


def test_rotary():
    assert not unlisted(modeling_rope_utils.RopeParameters.__annotations__, "rope_parameters")


def test_generation():
    keys = set(vars(transformers.GenerationConfig())) - {"_commit_hash"}
    assert not unlisted(keys, "generation_config.json")


@pytest.mark.parametrize(
    "name",
    [
        "Bert",
        "GPT2",
        "Roberta",
        "XLMRoberta",
        "Llama",
        "Qwen2",
        "DistilBert",
        "MPNet",
        "T5",
        "Gemma",
    ],
)
def test_tokenizer(name):
    bases = tokenization_utils_base.PreTrainedTokenizerBase, transformers.TokenizersBackend
    keys = parameters(getattr(transformers, f"{name}Tokenizer").__init__)
    keys |= read_by(r"""kwargs\.(?:get|pop)\(\s*"(\w+)""", *(base.__init__ for base in bases))
    objects = {
        "tokenizer",
        "tokenizer_object",
        "gguf_file",
        "post_processor",
    }  # No JSON can give these.
    objects |= {key for key in keys if key.startswith(("_", "tokenizer_pad", "tokenizer_trunc"))}
    assert not unlisted(keys - objects, "tokenizer_config.json")


def test_sentence_transformers():
    module = parameters(modules.Transformer.__init__) | set(modules.Transformer.config_keys)
    assert not unlisted(module - {"model_name_or_path"}, "sentence_bert_config.json")
    assert not unlisted(modules.Transformer._VALID_PROCESSING_KWARGS_KEYS, "processing_kwargs")
    assert not unlisted(parameters(modules.Pooling.__init__), "pooling")
    assert not unlisted(parameters(modules.Dense.__init__), "dense")
    assert not unlisted(parameters(modules.Normalize.__init__), "normalize")
    classes = [x for x in SentenceTransformer.__mro__ if x.__module__.startswith("sentence_")]
    keys = read_by(r"""model_config(?:\.get\(|\[)"(\w+)""", *classes)
    assert not unlisted(keys, "config_sentence_transformers.json")
    assert not unlisted(read_by(r"""module_config(?:\.get\(|\[)"(\w+)""", *classes), "modules.json")
