"""One try at answering a request: it is what `flow.generate` gives to an engine's call."""

from kvfabric.control.messages import Receipt
from kvfabric.router.dispatch import Assignment
from kvfabric.router.generation import Generation
from kvfabric.router.misses import MissTracker


class Attempt:
    """Tells an engine's client which workers to use, and takes its reports of their progress."""

    def __init__(self, generation: Generation, assignment: Assignment, misses: MissTracker) -> None:
        self.assignment = assignment
        self._generation = generation
        self._misses = misses

    @property
    def job_id(self) -> str:
        """The name under which the workers know this attempt."""
        return self.assignment.decision.job

    def on_receipt(self, receipt: Receipt) -> None:
        """Report how the decoder got the prompt's KV. A later receipt replaces an earlier one."""
        self._generation.record_receipt(receipt)
        self._misses.on_receipt(self._generation.decoder_receipt, self.assignment.decision)
        self.assignment.revision.scheduler.prefilled(self.assignment.decision)

    def on_token(self) -> None:
        """Report that the decoder has made a token. Only the first needs reporting."""
        self._generation.record_token()
