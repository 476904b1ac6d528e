"""The models that a router serves, and finding the one that a request names."""

from typing import NamedTuple

from kvfabric.router.engines.selector import ClientSelector
from kvfabric.router.errors import unknown_model
from kvfabric.router.placement import Dispatcher
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.workers.cluster import Cluster


class Model(NamedTuple):
    """Holds all that the router has once for each model."""

    cluster: Cluster
    prompts: Prompts
    clients: ClientSelector
    dispatcher: Dispatcher


class Models(list[Model]):
    """Lists the models in the order of `--model`. The first is for requests that name none."""

    def serving(self, name: object) -> Model | None:
        """Return the model that has this name, or whose workers have an adapter of this name."""
        for model in self:
            if name == model.cluster.model:
                return model
        for model in self:
            if model.cluster.is_base_model(name):
                return model
        for model in self:
            adapter = model.cluster.adapter_named(name)
            if adapter is not None and adapter.content:
                return model
        return None

    def for_request(self, name: object) -> Model:
        """Return the model for a request's `model`. Raises ApiError if there can be none."""
        if len(self) == 1:
            return self[0]
        model = self.serving(name)
        if model is not None:
            return model
        info = self[0].cluster.common_info
        if info is not None and info.url is not None:
            return self[0]  # vLLM may load an adapter of that name on demand.
        raise unknown_model(name, *(each.cluster.model for each in self))
