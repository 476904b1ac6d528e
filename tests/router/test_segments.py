"""Tokenizing in segments gives the tokens of the whole text, and does only the new work."""

import asyncio
import random
from pydoc_data.topics import topics
from threading import get_ident

import pytest
import transformers

from kvfabric.router.errors import ApiError
from kvfabric.router.text import segments
from kvfabric.router.text.rendering import Rendering
from kvfabric.router.text.segments import SEGMENT_CHARACTERS, SegmentEncoder
from kvfabric.router.text.tokenizer import Tokenizer
from tests.models import SMOLLM

# Byte-level BPE with and without digits apart, Unigram with two normalizers, and WordPiece.
MODELS = (
    SMOLLM,
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
)
MANUAL = " ".join(topics.values())
ODDITIES = [
    " ", "  ", "\n", "\n\n", "\r\n", "\t", "word", "Word ", "it's ", "1234567", "e\u0301 ",
    "\u0301", "漢字、", "かな。", "😀", "\u200d", "\ufb01 ", "a" * 300, " " * 70, "!" * 40,
    "\x00", "<|im_end|>", "<|endoftext|>", "</s>", "<mask>", "[SEP]",
]  # fmt: skip
CONTEXT = 1 << 20


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    return Tokenizer(request.param), transformers.AutoTokenizer.from_pretrained(request.param)


@pytest.fixture(scope="module")
def smollm():
    return Tokenizer(SMOLLM)


@pytest.fixture
def tokenized(monkeypatch):
    """This lists the length of each segment that has been tokenized."""
    lengths, encode = [], SegmentEncoder._encode

    def counting(self, segments):
        lengths.extend(len(segment.text) for segment in segments)
        return encode(self, segments)

    monkeypatch.setattr(SegmentEncoder, "_encode", counting)
    return lengths


def texts():
    yield from (MANUAL[:60_000], "x" * 70_000, "漢字" * 3000, " " * 5000, "12 " * 3000)
    for seed in range(40):
        generator = random.Random(seed)
        yield "".join(generator.choices(generator.sample(ODDITIES, 8), k=1500))[:6000]


async def test_the_tokens_are_those_of_the_whole_text(pair):
    ours, reference = pair
    for text in texts():
        for start in (text[: len(text) // 2], text):
            assert await ours.encode(start, CONTEXT) == reference.encode(start, verbose=False)


async def test_ordinary_text_is_never_tokenized_whole(pair):
    ours, _ = pair
    assert await ours._segments.encode(MANUAL[:100_000], None, CONTEXT) is not None


async def test_the_next_turn_of_a_chat_tokenizes_only_what_it_adds(smollm, tokenized):
    chat = [
        {"role": ("user", "assistant")[turn % 2], "content": MANUAL[turn * 900 :][:900]}
        for turn in range(101)
    ]
    await smollm.encode(chat[:-2], CONTEXT, owner="alice")
    tokenized.clear()
    tokens = await smollm.encode(chat, CONTEXT, owner="alice")
    assert sum(tokenized) < 1800 + 3 * SEGMENT_CHARACTERS
    reference = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert tokens == reference.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    await smollm.encode(chat, CONTEXT, owner="bob")
    assert sum(tokenized) > 90_000


async def test_a_text_far_past_the_context_is_refused_by_its_start(smollm, tokenized):
    with pytest.raises(ApiError, match="maximum context length is 8192"):
        await smollm.encode(MANUAL[:400_000], 8192, owner="long")
    assert sum(tokenized) < 150_000


async def test_two_words_wait_for_nobody_and_a_client_that_left_costs_no_more(smollm, tokenized):
    long = [asyncio.create_task(smollm.encode(MANUAL, CONTEXT, owner=n)) for n in range(50)]
    await asyncio.sleep(0)
    assert await smollm.encode("two words", CONTEXT)
    assert not any(task.done() for task in long)
    for task in long:
        task.cancel()
    await asyncio.gather(*long, return_exceptions=True)
    await segments.threads.run(lambda: None, 0)
    assert sum(tokenized) < len(MANUAL)
    assert segments.threads.waiting_characters == 0


async def test_too_much_waiting_text_is_refused(smollm, monkeypatch):
    monkeypatch.setattr(segments, "MAX_WAITING_CHARACTERS", 10_000)
    both = [smollm.encode(MANUAL[:20_000], CONTEXT, owner=name) for name in "ab"]
    tokens, refusal = await asyncio.gather(*both, return_exceptions=True)
    assert (len(tokens) > 1000, refusal.status) == (True, 429)


async def test_many_tools_are_not_rendered_on_the_event_loop(tokenizer, monkeypatch):
    threads = []
    monkeypatch.setattr(tokenizer, "_render", lambda *_: threads.append(get_ident()) or "text")
    for count in (1, 5000):
        rendering = Rendering(tools=[{"name": "f"}] * count)
        await tokenizer.encode([{"role": "user", "content": "Hi"}], CONTEXT, rendering)
    assert threads[0] == get_ident() != threads[1]


async def test_half_a_surrogate_pair_in_a_message_is_a_bad_request(tokenizer):
    with pytest.raises(ApiError, match="surrogate"):
        await tokenizer.encode([{"role": "user", "content": "Hi", "name": "\ud83d"}], CONTEXT)
