import pytest

from kvfabric.router.text import TextStream, Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


async def pieces(tokenizer, text, stops=()):
    tokens, stream, result = await tokenizer.encode(text, 100), TextStream(tokenizer, [], stops), []
    for count, token in enumerate(tokens, 1):
        result.append(stream.push(token, last=count == len(tokens)))
        if stream.stopped:
            break
    return result


async def test_half_a_character_is_held_back(tokenizer):
    assert await pieces(tokenizer, "a€b") == ["a", "", "", "€", "b"]


async def test_the_start_of_a_stop_string_is_held_until_it_is_decided(tokenizer):
    assert await pieces(tokenizer, "aENxENDb", ["END"]) == ["a", "", "", "ENx", "", "", ""]
    assert await pieces(tokenizer, "aEN", ["END"]) == ["a", "", "EN"]
