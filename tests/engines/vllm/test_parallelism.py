"""`up` reads parallelism from vLLM's arguments as vLLM's own parser does."""

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvfabric.launch.vllm_servers import parallelism_of
from tests.launch.test_pools import SPELLINGS


def test_each_spelling_means_to_vllm_what_it_means_to_us():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for arguments, _, _ in SPELLINGS:
        given = parser.parse_args(arguments.split())
        ranks_here = given.data_parallel_size_local or given.data_parallel_size
        of_a_rank = given.tensor_parallel_size * given.pipeline_parallel_size
        gpus = of_a_rank * given.prefill_context_parallel_size * ranks_here // given.nnodes
        assert parallelism_of(arguments.split())[:2] == (gpus, given.data_parallel_size), arguments
