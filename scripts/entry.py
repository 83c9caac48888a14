"""Where the installed commands start. It imports nothing slow, so that Ctrl-C is clean from the first moment."""

from .interrupts import exit_on_interrupt, exit_on_sigterm


def ringmill() -> None:
    exit_on_sigterm()
    with exit_on_interrupt():
        from .cli import main
    main()


def decode_bench() -> None:
    exit_on_sigterm()
    with exit_on_interrupt():
        from .decode_bench import main
    main()
