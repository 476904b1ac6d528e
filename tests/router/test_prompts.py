"""The tokens that the router gives a request for the built-in engine."""

import pytest

from kvfabric.control.routing import Prompt
from kvfabric.router.admin.naming import prefix_of
from kvfabric.router.api.models import Model
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.engines.selector import ClientSelector
from kvfabric.router.errors import ApiError
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.text.tokenizer import Tokenizer

SYSTEM = {"role": "system", "content": "Rules."}
USER = {"role": "user", "content": "Hi"}
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def own_tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture
async def text_of(cluster, join, own_tokenizer):
    await join("both-0")
    ledger = Ledger(MemoryBudget(1 << 20))
    prompts = Prompts(cluster, own_tokenizer, canonical=False)
    model = Model(cluster, prompts, ClientSelector(cluster, prompts, None, ledger, "builtin"), None)

    async def text_of(template, **fields):
        own_tokenizer._tokenizer.chat_template = template
        return prompts.text_of(await prefix_of(model, fields, Prompt([]), {}))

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
        ("{{ add_generation_prompt }}", {"add_generation_prompt": False}, "False"),
        ("{{ documents[0].text }}", {"documents": [{"text": "a"}]}, "a"),
        ("{{ tools is none }}", {"tools": []}, "True"),
        ("{{ tools[0].function.name }}", {"tools": [{"function": {"name": "f"}}]}, "f"),
        (TURNS, {"messages": [USER | {"role": "developer"}]}, "<system>Hi"),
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


@pytest.mark.parametrize("name", ["truncate_prompt_tokens", "system", "reasoning_effort"])
async def test_what_only_vllm_would_do_to_a_prompt_is_refused(text_of, name):
    with pytest.raises(ApiError, match=f"built-in engine takes no request with `{name}`"):
        await text_of(TURNS, messages=[USER], **{name: "3"})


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
