"""Refusing a flag that is given twice, whose first value would otherwise be dropped unseen."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from kvfabric.base.errors import UsageError


class FlagsOnce(TyperCommand):
    """A command that takes each flag once. A setting, such as `--url`, may still be overridden."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Raise UsageError for a repeated flag, and otherwise parse as usual."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            takes_value = not getattr(parameter, "is_flag", False)
            if count > 1 and takes_value and not parameter.envvar:
                flag = parameter.opts[0]
                advice = "Run the command once for each."
                if flag == "--prompt-file":
                    advice += " To cache or pin many files, use `kvfabric cache ingest`."
                raise UsageError(f"{flag} is given {count} times, but takes one value. {advice}")
        return super().parse_args(ctx, args)
