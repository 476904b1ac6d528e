"""vLLM's command, with three names that LMCache 0.5.7 wants and vLLM has dropped.

None of them is on the path of the KV. Its engine must be forked, in order to have them too.
"""

from vllm.entrypoints.cli.main import main
from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import CachedRequestData

if __name__ == "__main__":
    full_attention = kv_cache_interface.KVCacheSpecKind.FULL_ATTENTION
    kv_cache_interface.get_kv_cache_spec_kind = lambda _: full_attention
    kv_cache_interface.KVCacheGroup.kv_cache_spec = property(
        lambda group: next(iter(group.kv_cache_specs.values()))
    )
    CachedRequestData.resumed_req_ids = frozenset()
    main()
