"""What a prompt with an image loads after a restart, under the names that vLLM gives its media."""

import contextlib
import shutil
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config.multimodal import MultiModalConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.request import Request

from kvfabric.engines.vllm.identity.media import Media
from tests.engines.vllm import stepped
from tests.engines.vllm.test_weights import CHUNKS, NOTHING, reused


def image(identifier, shade=None):
    data = None
    if shade is not None:
        data = MultiModalKwargsItem.dummy()
        data["dummy"].data = torch.full((4, 3), shade, dtype=torch.bfloat16)
    place = PlaceholderRange(offset=4, length=50)
    return MultiModalFeatureSpec(data, "image", identifier, place)


def names(item, folder="org/model", caches=True, **options):
    options = MultiModalConfig(mm_processor_cache_gb=4 * caches, **options)
    config = SimpleNamespace(
        model_config=SimpleNamespace(model=str(folder), multimodal_config=options),
        cache_config=SimpleNamespace(enable_prefix_caching=caches),
    )
    return Media(config, None).names(SimpleNamespace(mm_features=[item]))


def test_an_image_under_a_reused_name_loads_only_its_own_kv(model, tmp_path):
    def life(item):
        engine = stepped.SteppedEngine(model, "kv_both", disk_cache=str(tmp_path), chunk_tokens=32)
        with (
            contextlib.closing(engine),
            mock.patch.object(stepped, "Request", partial(Request, mm_features=[item])),
            mock.patch.object(Request, "has_encoder_inputs", False),
        ):
            return reused(engine)

    assert [life(image("uuid:photo", shade)) for shade in (1, 2, 1)] == [NOTHING, NOTHING, CHUNKS]


@pytest.mark.parametrize("form", ["uuid:renderer0-mm-{}", "content:of-{}-and-options", "mm-{}"])
def test_counted_media_are_named_by_their_content_or_else_not_shared(form):
    def name(number, shade):
        return names(image(form.format(number), shade), caches=False)

    assert name(1, 1) == name(2, 1) != name(1, 2)
    assert name(1, None) != name(1, None)


def test_vllms_own_hash_of_the_content_is_the_name_that_it_always_was():
    assert names(image("content:abc", 1)) == names(image("content:abc")) == ("content:abc@4+50",)


def test_a_clients_name_is_not_trusted_where_the_content_cannot_be_read():
    item = image("uuid:photo", 1)
    assert len({names(item, mm_processor_cache_type="shm") for _ in range(2)}) == 2


def test_the_preprocessing_is_named(model, tmp_path):
    item, folder = image("content:abc"), shutil.copytree(model, tmp_path / "copy")
    found = [
        names(item),
        names(item, mm_processor_kwargs={"max_pixels": 1}),
        names(item, media_io_kwargs={"video": {"num_frames": 2}}),
        names(item, video_pruning_rate=0.5),
        names(item, video_pruning_rate=0.5, video_pruning_method="vidcom2"),
    ]
    for file in ("preprocessor_config", "processor_config", "video_preprocessor_config"):
        (folder / f"{file}.json").write_text("{}")
        found.append(names(item, folder))
    assert len(set(found)) == len(found)
