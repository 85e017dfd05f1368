"""The loggers under `smallops`, which `SMALLOPS_LOG` switches on."""

import functools
import logging
import os

_LEVELS = {"": None, "0": None, "1": logging.INFO, "info": logging.INFO, "debug": logging.DEBUG}


def get_logger(module: str) -> logging.Logger:
    _configure()
    return logging.getLogger(module)


@functools.cache
def _configure() -> None:
    logger = logging.getLogger("smallops")
    setting = os.environ.get("SMALLOPS_LOG", "")
    if (name := setting.strip().lower()) not in _LEVELS:
        raise ValueError(f"SMALLOPS_LOG must be one of 0, 1, info, debug, not {setting!r}")
    if level := _LEVELS[name]:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False  # or a program that logs too would print each line twice
    elif logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING)  # or a program whose own level is DEBUG would print our lines
