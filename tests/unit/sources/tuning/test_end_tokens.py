"""The token that ends a text, where a tokenizer has several that could."""

import pytest
from tokenizers import AddedToken

from batchwire.errors import SettingsError
from tests.support.chats import byte_level
from tests.support.files import load, samples, write

USES = [{"text": "a", "pack": 4}, {"text": "a", "causal": True}, {"prompt": "a", "completion": "b"}]


def ending(folder, tokenizer, **options):
    path = write(folder, "tokenizer.json", tokenizer.to_str())
    [sample] = samples(load(folder, "a.jsonl", [{"a": "xy", "b": "z"}], tokenizer=str(path), **options))
    return tokenizer.id_to_token(sample["input_ids"][-1])


@pytest.mark.parametrize("options", USES, ids=str)
def test_the_special_one_is_the_real_one(tmp_path, options):
    tokenizer = byte_level(["<s>", "<eos>"])
    tokenizer.add_tokens([AddedToken("</s>", special=False)])
    assert ending(tmp_path, tokenizer, **options) == "<eos>"


@pytest.mark.parametrize("options", USES, ids=str)
def test_two_special_ones_are_a_question(tmp_path, options):
    tokenizer = byte_level(["<s>", "</s>", "<eos>"])
    with pytest.raises(SettingsError, match=r"has </s> and <eos>.*--end-token '<eos>'"):
        ending(tmp_path, tokenizer, **options)
    for token in ("<eos>", "</s>"):
        assert ending(tmp_path, tokenizer, end_token=token, **options) == token
    with pytest.raises(SettingsError, match="'<EOS>' is not one token"):
        ending(tmp_path, tokenizer, end_token="<EOS>", **options)


def test_nothing_is_asked_where_no_text_is_ended(tmp_path):
    assert ending(tmp_path, byte_level(["<s>", "</s>", "<eos>"]), text="a") == "y"
