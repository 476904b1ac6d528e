"""LoRA adapters for the tests' model."""

import json

import numpy as np
from safetensors.numpy import save_file


def train(folder, seed):
    folder.mkdir(exist_ok=True)
    normal, weights = np.random.default_rng(seed).normal, {}
    for layer in range(4):
        for part, shape in (("A", (8, 256)), ("B", (128, 8))):
            name = f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{part}.weight"
            weights[name] = normal(0, 0.2, shape).astype("f")
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
