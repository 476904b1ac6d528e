"""A tiny random model that, given tools, thinks and then calls two of them."""

from itertools import pairwise

import torch
import transformers

from tests.engines.vllm.conftest import SHAPE
from tests.models import CHAT_TEMPLATE, END, save_tiny_model

PARSERS = ["--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
# Each piece is one token, which the next one follows.
SCRIPT = [
    "<go>", "<think>", "~Rain", "~ or", "~ sun?", "</think>", "~Let me", "~ look.", "<tool_call>",
    '{"name": ', '"weather", ', '"arguments": {', '"city": "Os', 'lo", "days', '": 2}}',
    "</tool_call>", '\n<tool_call>{"name": "weather"', ', "arguments": {"city"', ': "Ri', 'ga"}}',
    "\n</tool_call>",
]  # fmt: skip


def save_scripted_model(folder):
    """Without tools it is as random as the other tiny models, so that its KV matters."""
    path = save_tiny_model(folder, **SHAPE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens(SCRIPT)
    tokenizer.chat_template = CHAT_TEMPLATE + "{% if tools %}<go>{% endif %}"
    tokenizer.save_pretrained(path)

    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    script = tokenizer.convert_tokens_to_ids(SCRIPT)
    with torch.no_grad():
        head[script] *= 0.5  # Other tokens hardly ever lead into the script.
        for token, following in pairwise([*script, END]):
            embeddings[token] = 1e4 * head[following]  # This drowns what the layers add.
    model.save_pretrained(path)
    return path
