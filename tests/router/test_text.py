import random

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from kvfabric.router.text.stream import TextStream
from kvfabric.router.text.tokenizer import Tokenizer


async def segments(tokenizer, text, stops=()):
    tokens, stream, result = await tokenizer.encode(text, 100), TextStream(tokenizer, [], stops), []
    for count, token in enumerate(tokens, 1):
        result.append(stream.push(token, last=count == len(tokens)))
        if stream.stopped:
            break
    return result


async def test_half_a_character_is_held_back(tokenizer):
    assert await segments(tokenizer, "a€b") == ["a", "", "", "€", "b"]


async def test_the_start_of_a_stop_string_is_held_until_it_is_decided(tokenizer):
    assert await segments(tokenizer, "aENxENDb", ["END"]) == ["a", "", "", "ENx", "", "", ""]
    assert await segments(tokenizer, "aEN", ["END"]) == ["a", "", "EN"]


def streamed(tokenizer, tokens, before=()):
    stream = TextStream(tokenizer, before, [])
    return [stream.push(token, last=n == len(tokens)) for n, token in enumerate(tokens, 1)]


async def test_the_last_token_flushes_half_a_character(tokenizer):
    tokens = await tokenizer.encode("a€", 100)
    assert streamed(tokenizer, tokens[:-1]) == ["a", "", "\ufffd"]


async def test_a_prompt_that_ends_in_half_a_character_is_not_repeated(tokenizer):
    prompt = await tokenizer.encode("abc€", 100)
    answer = await tokenizer.encode("d", 100)
    assert streamed(tokenizer, answer, before=prompt[:-1]) == ["d"]


def test_the_segments_of_any_tokens_add_up_to_their_text(tokenizer):
    generator = random.Random(0)
    for _ in range(300):
        tokens = generator.choices(range(257), k=30)
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.fixture
def llama_like(tmp_path):
    """Its tokens 0 to 255 are bytes, and it drops the space at the start of a text."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    return Tokenizer(str(tmp_path))


def test_a_completion_keeps_the_space_after_its_prompt(llama_like):
    assert streamed(llama_like, [257, 256], before=[256]) == [" two", " one"]
    assert streamed(llama_like, [257, 256]) == ["two", " one"]


def test_a_stray_byte_does_not_break_the_stream(llama_like):
    segments = streamed(llama_like, [*"€".encode(), 0xE2, 256, 257])
    assert segments == ["", "", "€", "", "\ufffd one", " two"]


async def test_a_tokenizer_that_is_written_in_python_streams_too(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert await segments(Tokenizer(str(tmp_path)), "a€b") == ["a", "", "", "€", "b", ""]
