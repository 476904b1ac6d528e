"""SGLang imports its kernels from here. Its attention backend `torch_native` calls none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **more):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return missing
