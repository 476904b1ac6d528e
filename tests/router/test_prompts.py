"""The tokens that the router gives a request's fields."""

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from kvfabric.router.errors import ApiError
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.text.rendering import Rendering
from kvfabric.router.text.tokenizer import Tokenizer
from tests.models import END

SYSTEM = {"role": "system", "content": "Rules."}
USER = {"role": "user", "content": "Hi"}
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def own_tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture
async def text_of(cluster, join, own_tokenizer):
    await join("both-0")
    prompts = Prompts(cluster, own_tokenizer, canonical=False)

    async def text_of(template, **fields):
        own_tokenizer._tokenizer.chat_template = template
        return prompts.text_of(await prompts.prefix_of(fields))

    return text_of


@pytest.mark.parametrize(
    ("template", "prefix"),
    [
        (TURNS + "{% if add_generation_prompt %}<assistant>{% endif %}", "<system>Rules.<user>"),
        (TURNS + "<always>", "<system>Rules.<user>"),
        ("[INST]{{ messages[0].content }} {{ messages[1].content }}[/INST]", "[INST]Rules. "),
    ],
)
async def test_a_system_message_is_how_every_chat_with_it_begins(text_of, template, prefix):
    assert await text_of(template, prompt="Rules.", as_system=True) == prefix
    assert (await text_of(template, messages=[SYSTEM, USER])).startswith(prefix)


@pytest.mark.parametrize(
    ("template", "fields", "text"),
    [
        ("{{ mood }}", {"chat_template_kwargs": {"mood": "calm"}}, "calm"),
        ("ours", {"chat_template_kwargs": {"chat_template": "theirs", "tokenize": 1}}, "ours"),
        ("{{ reasoning_effort }} {{ enable_thinking }}", {"reasoning_effort": "low"}, "low True"),
        ("{{ add_generation_prompt }}", {"add_generation_prompt": False}, "False"),
        ("{{ documents[0].text }}", {"documents": [{"text": "a"}]}, "a"),
        ("{{ tools is none }}", {"tools": []}, "True"),
        (
            "{{ tools[0].function | tojson }}",
            {"tools": [{"function": {"parameters": {}, "name": "f"}}]},
            '{"name": "f", "description": null, "parameters": {}}',
        ),
        (
            "{{ messages[0].tool_calls[0].function.arguments.a }}",
            {"messages": [{"tool_calls": [{"function": {"arguments": '{"a": 7}'}}]}]},
            "7",
        ),
        (
            TURNS,
            {"messages": [USER | {"content": [{"type": "text", "text": "a"}], "refusal": None}]},
            "<user>a",
        ),
        (TURNS, {"messages": None, "prompt": ["one"]}, "one"),
    ],
)
async def test_the_template_gets_what_an_engine_would_give_it(text_of, template, fields, text):
    assert await text_of(template, **{"messages": [USER]} | fields) == text


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"prompt": "abcdef"}, "def"),
        ({"prompt": "abcdef", "truncation_side": "right"}, "abc"),
        ({"prompt": "abcdef", "truncate_prompt_tokens": -1}, "abcdef"),
        ({"prompt": "x" * 9000 + "abc", "truncate_prompt_tokens": -1}, "x" * 1020 + "abc"),
        ({"prompt": [64, 65, 66, 67]}, "bcd"),
        ({"messages": [USER]}, ">Hi"),
    ],
    ids=range(6),
)
async def test_a_prompt_is_truncated_as_vllm_does(text_of, fields, text):
    assert await text_of(TURNS, **{"truncate_prompt_tokens": 3} | fields) == text


async def test_truncation_keeps_the_first_token_that_a_tokenizer_adds(tiny_model, tmp_path):
    backend = Tokenizer(tiny_model).backend
    backend.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", END)])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer = Tokenizer(str(tmp_path))
    tokens = await tokenizer.encode("abcdef", 100, Rendering(truncate_prompt_tokens=3))
    backend.enable_truncation(3, direction="left")
    assert tokens == backend.encode("abcdef").ids == [END, 68, 69]


async def test_a_template_stays_in_its_sandbox(text_of):
    assert (
        await text_of("{% for m in messages %}{{ loop.first }}{% endfor %}", messages=[USER])
        == "True"
    )
    for escape in ("loop._iterable.x", "m.clear()", "loop.cycle.__func__.x"):
        with pytest.raises(ApiError, match="unsafe"):
            await text_of(
                "{% for m in messages %}{{ " + escape + " }}{% endfor %}", messages=[USER]
            )
