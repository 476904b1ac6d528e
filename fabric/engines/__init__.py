"""The only code that knows an inference engine."""
