"""The actions that are the same for a pool and for a tier: looking at prefixes, and removing."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from kvfabric.cache.format.chunks import Chain
from kvfabric.cache.manage.views import MAX_LISTED, PrefixTree, TierView
from kvfabric.control.routing import Adapter, Manage, Prompt
from kvfabric.kv.keys import Scope, shared_length

_EXCERPT_TOKENS = 32

Row = dict[str, Any]
TREE_ACTIONS = ("lookup", "resolve", "list", "explain", "drop", "clear")


class TreeActions:
    """Runs one of the `TREE_ACTIONS` on one tree, on the thread that may use the tree.

    Its rows begin with the columns of `place`. `cut` cuts a prompt into the tree's nodes.
    """

    def __init__(
        self,
        tree: PrefixTree,
        place: Row,
        scope: Scope,
        cut: Callable[[Scope, Sequence[int]], Chain],
    ) -> None:
        self._tree = tree
        self._place = place
        self._scope = scope
        self._cut = cut

    def run(self, job: Manage) -> list[Row]:
        """Run the job's action, and return its rows."""
        match job.action:
            case "resolve":
                return self._resolve(job)
            case "list":
                prefixes = self._tree.prefixes(job, MAX_LISTED)
                return [self._place | each.listed() for each in prefixes]
            case "explain":
                return self._explain(job)
            case "drop":  # It has been moved elsewhere. Longer prompts that begin with it stay.
                return self._remove(job, [job.prompt], with_longer=False)
            case "clear":  # Both the exact and the lossy prefix go, with all that continues them.
                other = [replace(job.prompt, lossy=not job.prompt.lossy)] if job.prompt else []
                return self._remove(job, [job.prompt, *other], with_longer=True)
        return self._lookup(job)

    def _chain(self, prompt: Prompt) -> Chain:
        return self._cut(prompt.scope(self._scope), prompt.tokens)

    def _lookup(self, job: Manage) -> list[Row]:
        prefix = self._tree.longest_prefix(self._chain(job.prompt)) if job.prompt else None
        if prefix is None:
            return []
        row = self._place | prefix.columns()
        if isinstance(self._tree, TierView):
            row["retained_s"] = self._tree.retained_s(prefix)
        return [row]

    def _resolve(self, job: Manage) -> list[Row]:
        """Find the prompt whose key begins with the job's hex digits, if all of it is here."""
        for labels in self._tree.lineages(job.key, job) if job.key else ():
            tokens = [token for label in labels for token in label.token_list()]
            if len(tokens) == labels[-1].end:
                scope = labels[-1].scope
                tokens += labels[-1].lookahead_list()
                adapter = Adapter("", scope.adapter) if scope.adapter else None
                return [{"prompt": Prompt(tokens, scope.salt, scope.tenant, scope.lossy, adapter)}]
        return []

    def _explain(self, job: Manage) -> list[Row]:
        """Say how much of the prompt the tree holds, and where its nearest prefix diverges."""
        assert job.prompt is not None
        chain = self._chain(job.prompt)
        prefix = self._tree.longest_prefix(chain)
        held_tokens = prefix.last.end if prefix else 0
        rest = chain.tokens[held_tokens:]
        children = self._tree.children(chain.parent(held_tokens // chain.size))
        others = (label.token_list() for label in children)
        shared, nearest = max(
            ((shared_length(rest, each), each) for each in others), default=(0, [])
        )
        columns = {
            "tokens": held_tokens,
            "piece_tokens": chain.size,
            "evicted": False,  # A router of the last release reads this.
            "shared_tokens": held_tokens + shared,
            "their_tokens": nearest[shared : shared + _EXCERPT_TOKENS],
        }
        return [self._place | columns]

    def _remove(self, job: Manage, prompts: list[Prompt | None], *, with_longer: bool) -> list[Row]:
        """Remove what the job selects of each prompt and no pin keeps. None is every prompt."""
        chains = [self._chain(prompt) if prompt else None for prompt in prompts]
        removed = [self._tree.remove(job, chain, with_longer=with_longer) for chain in chains]
        columns = {
            "tokens": sum(each.tokens for each in removed),
            "pinned_tokens": sum(each.pinned_tokens for each in removed),
        }
        return [self._place | columns]
