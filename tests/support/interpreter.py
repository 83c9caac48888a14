"""Makes Triton's interpreter several times as fast, without changing what it computes."""

from triton.runtime import interpreter


def speed_up():
    # It works out whether each integer operation overflowed, for an assertion that is off.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)

    # It builds a table of all types for each look-up.
    look_up, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: (
        known[kind.name] if kind.name in known else known.setdefault(kind.name, look_up(kind))
    )

    # It searches the whole language for functions to replace at every call of a helper, such as tl.sum.
    patch, run, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return patch(function)

    def run_afresh(*arguments, **keywords):
        done.clear()
        return run(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
