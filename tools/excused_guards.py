"""The guards that only newer releases of Python need. Each is a file, and the start of the guard's text."""

EXCUSED = {  # by the release, and the test that notices there
    "Python 3.12: test_a_program_that_has_redefined_super": (
        "observer/instructions.py",
        "function is not super",
    ),
    "Python 3.12: test_an_instruction_with_a_long_argument": (
        "observer/observer.py",
        "offset not in known.handlers",
    ),
    "Python 3.14: test_an_attribute_is_noticed_wherever_python_keeps_it": (
        "native/runtime/pool.py",
        "tensor.inline_attributes",
    ),
}


def reason_for(file: str, text: str) -> str | None:
    return next((why for why, (name, start) in EXCUSED.items() if file == name and text.startswith(start)), None)
