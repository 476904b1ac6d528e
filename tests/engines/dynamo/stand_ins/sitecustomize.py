"""Dynamo imports this for images. The real one needs torchvision, which vLLM's CPU build lacks."""

import sys
import types

images = types.ModuleType("transformers.models.qwen2_vl.image_processing_qwen2_vl")
images.smart_resize = None
sys.modules[images.__name__] = images
