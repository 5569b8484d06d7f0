"""Makes Triton's interpreter treat bfloat16 as a GPU does."""


def mend_bfloat16(interpreter):
    """It would multiply the bits as integers, and round toward zero."""
    import numpy
    import torch

    builder, language = interpreter.InterpreterBuilder, interpreter.tl
    usual_dot, usual_cast = builder.create_dot, builder.cast_impl

    def widened(handle):
        if not handle.dtype.scalar.is_bf16():
            return handle
        return interpreter.TensorHandle(
            (handle.data.astype("uint32") << 16).view("float32"), language.float32
        )

    def cast(self, source, kind):
        if source.dtype.scalar.is_bf16() and kind.scalar.is_fp32():
            return widened(source)
        if source.dtype.scalar.is_fp32() and kind.scalar.is_bf16():
            rounded = torch.from_numpy(numpy.array(source.data)).bfloat16()
            return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), kind.scalar)
        return usual_cast(self, source, kind)

    builder.create_dot = lambda self, a, b, *rest: usual_dot(self, widened(a), widened(b), *rest)
    builder.cast_impl = cast
