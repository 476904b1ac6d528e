"""SGLang imports its kernels from here. Its attention backend `torch_native` calls none.

SGLang turns its AMX kernels on only if this module defines an operator in `torch.ops`, so they stay
off on every CPU.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **more):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return missing
