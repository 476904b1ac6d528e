"""Tiny random models with a byte tokenizer, made without the network, and reference answers."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 257
END = 256
CHAT_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)

LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def save_tiny_model(folder, kind="llama", *, seed=0, **settings):
    """Weights are large enough that every token of the prompt sways the answer."""
    common = {"initializer_range": 0.3, "bos_token_id": END, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, pad_token_id=END, **common | (settings or LLAMA)
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return str(folder)


@cache
def _load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def reference_tokens(name, prompt, count):
    """What transformers' own `generate` gives, greedily."""
    ids = torch.tensor([prompt])
    output = _load(name).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def random_prompt(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, END, (length,), generator=generator).tolist()


if __name__ == "__main__":  # downloads it, for what then runs without a network
    _load(SMOLLM)
    transformers.AutoTokenizer.from_pretrained(SMOLLM)
