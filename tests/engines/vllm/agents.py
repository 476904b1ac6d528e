"""Seeded sessions of agents on the three APIs, the real chat templates, and a model for them."""

import copy
import json
import random
import re
from functools import cache
from importlib.metadata import distribution

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATES = ("qwen3_5_think", "glm4_7", "gemma4", "llama3_1", "deepseekv4_1_flash")
CONTEXT = 16_384
_VOCABULARY = """
    the a of to in is it file line test error value return import module function request worker
    cache prefix block session token lighthouse harbour weather passed failed skipped because
    naïve größer 東京 "quoted" path/to/file.py {"key": 1} 42 3.14 -- def(x):
"""
WORDS = _VOCABULARY.split()


@cache
def template(name):
    """They are the models' own, as `trl` ships them."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_model(folder):
    """A Llama of one layer, whose tokenizer adds a BOS and merges bytes as a real one does."""
    texts = [*map(template, TEMPLATES), " ".join(WORDS * 20)]
    markers = sorted({*re.findall(r"<[^<>\s'\"{}]{2,30}>", "".join(texts))})
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(markers)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template("qwen2_5"),
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=64,
        max_position_embeddings=CONTEXT,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "Where it is"}},
    "required": ["path"],
}
FUNCTIONS = [{"name": name, "description": f"To {name} a file"} for name in ("read", "edit")]
EPHEMERAL = {"type": "ephemeral"}


class Session:
    """One agent's conversation, in the shapes that agents' harnesses give it.

    Each subclass writes the messages of one API. `body()` is the request as it stands.
    """

    path: str

    def __init__(self, seed, template_name=None, *, opening_bytes=2000):
        self.random = random.Random(f"{seed} {self.path} {template_name} {opening_bytes}")
        self.options = {"temperature": 0}
        if template_name is not None:
            self.options["chat_template_kwargs"] = {"chat_template": template(template_name)}
        self.most_calls = 1 if template_name == "llama3_1" else 3  # It refuses parallel ones.
        self.template_name = template_name
        self.system = self.text(600)
        self.messages = []
        self.ask(self.text(opening_bytes))

    def text(self, size=None):
        count = (size or self.random.randint(200, 1200)) // 6
        return " ".join(self.random.choices(WORDS, k=count))

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def parts(self, text, kind="text"):
        """Return the text as it is, or in several parts."""
        if self.maybe(0.3):
            return text
        cut = self.random.randint(1, 100)
        return [{"type": kind, "text": each} for each in (text[:cut], text[cut:]) if each]

    def calls(self):
        """Return the id, name and arguments of each call of one step."""
        return [
            (
                f"call_{self.random.getrandbits(48):x}",
                self.random.choice(FUNCTIONS)["name"],
                self.random.choice([None, {}, {"path": self.text(20)}, {"z": [1], "a": None}]),
            )
            for _ in range(self.random.randint(1, self.most_calls))
        ]

    def go_on(self):
        """Take one step of any kind."""
        if self.maybe(0.6):
            self.use_tools()
        else:
            self.converse(reminds=self.maybe())

    def converse(self, *, reminds=False):
        """Add an answer, perhaps a late system message, and the user's next question."""
        self.answer(self.text())
        if reminds:
            self.remind()
        self.ask(self.text())

    def ask(self, text):
        self.messages.append({"role": "user", "content": self.parts(text)})

    def answer(self, text):
        self.messages.append({"role": "assistant", "content": text})

    def remind(self):
        is_strict = self.template_name == "qwen3_5_think"  # It refuses a late system message.
        role = "developer" if is_strict or self.maybe() else "system"
        self.messages.append({"role": role, "content": self.text(100)})


class Chat(Session):
    path = "/v1/chat/completions"

    def use_tools(self):
        calls = self.calls()
        thought, said = self.text(), self.text(60)
        in_parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": said}]
        forms = [{"content": None}, {"content": in_parts}, {"content": said, "reasoning": thought}]
        tool_calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(it)}}
            for id, name, it in calls
        ]
        step = self.random.choice(forms)
        self.messages.append({"role": "assistant", "tool_calls": tool_calls, **step})
        for id, _, _ in calls:
            result = self.parts(self.text())
            self.messages.append({"role": "tool", "tool_call_id": id, "content": result})

    def body(self, max_tokens=2):
        tools = [{"type": "function", "function": f | {"parameters": SCHEMA}} for f in FUNCTIONS]
        messages = [{"role": "developer", "content": self.system}, *self.messages]
        return self.options | {"messages": messages, "tools": tools, "max_tokens": max_tokens}


class Messages(Session):
    """As Claude Code writes it: a new billing header each time, and a marker on the last block."""

    path = "/v1/messages"
    marker = EPHEMERAL

    def remind(self):
        # vLLM would move it to the start for Qwen, if that were the server's own template.
        if self.template_name != "qwen3_5_think":
            self.messages.append({"role": "system", "content": self.text(100)})

    def use_tools(self):
        calls = self.calls()
        thought = {"type": "thinking", "thinking": self.text(), "signature": "c2lnbmVk"}
        blocks = [thought, {"type": "text", "text": self.text(60)}][self.random.randint(0, 2) :]
        for id, name, given in calls:
            blocks.append({"type": "tool_use", "id": id, "name": name, "input": given or {}})
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": self.parts(self.text())}
            for id, _, _ in calls
        ]
        self.messages.append({"role": "assistant", "content": blocks})
        self.messages.append({"role": "user", "content": results})

    def body(self, max_tokens=2):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={self.random.getrandbits(20):x};"
        system = [{"type": "text", "text": text} for text in (billing, self.system)]
        messages = copy.deepcopy(self.messages)
        if self.marker is not None:
            last = messages[-1]
            if isinstance(last["content"], str):
                last["content"] = [{"type": "text", "text": last["content"]}]
            for block in (system[-1], last["content"][-1]):
                block["cache_control"] = self.marker
        tools = [each | {"input_schema": SCHEMA} for each in FUNCTIONS]
        fields = {"system": system, "messages": messages, "tools": tools, "max_tokens": max_tokens}
        return self.options | fields


class Responses(Session):
    """As Codex writes it, with a namespace of tools and a custom one."""

    path = "/v1/responses"

    def ask(self, text):
        self.messages.append({"role": "user", "content": self.parts(text, "input_text")})

    def use_tools(self):
        calls, results = [], []
        if self.maybe():
            thought = [{"type": "reasoning_text", "text": self.text()}]
            calls.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": thought})
        for id, name, given in self.calls():
            function = {"type": "function_call", "name": name, "arguments": json.dumps(given)}
            custom = {"type": "custom_tool_call", "name": "patch", "input": self.text(60)}
            call = self.random.choice([function, function | {"namespace": "files"}, custom])
            calls.append(call | {"call_id": id})
            results.append({"type": f"{call['type']}_output", "call_id": id, "output": self.text()})
        self.messages += [*calls, *results]

    def body(self, max_tokens=2):
        functions = [each | {"type": "function", "parameters": SCHEMA} for each in FUNCTIONS]
        files = {"type": "namespace", "name": "files", "description": "Files", "tools": functions}
        patch = {"type": "custom", "name": "patch", "description": "To apply a patch"}
        return self.options | {
            "instructions": self.system,
            "input": list(self.messages),
            "tools": [*functions, files, patch],
            "max_output_tokens": max_tokens,
            "store": False,
        }


APIS = (Chat, Messages, Responses)
