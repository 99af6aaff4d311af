"""Read the kernels' signatures from Metal source, and rewrite that source as plain C++."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

# The folder of our stand-in for <metal_stdlib>, which every runtime but Apple's compiles against.
STDLIB_FOLDER = Path(__file__).parent / "include"
# The file name under which those runtimes compile a library's whole source.
SOURCE_NAME = "source.metal"
# Apple's compiler has this name for it.
_APPLE_SOURCE_NAME = "program_source"
_MAX_QUOTED_LINES = 8

FLOAT_WITHOUT_SUFFIX = r"(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])"
_LINE_DIRECTIVE = re.compile(r'^[ \t]*#[ \t]*line[ \t]+(\d+)(?:[ \t]+"([^"\n]*)")?', re.MULTILINE)
_NOT_CODE = re.compile(rf"{_LINE_DIRECTIVE.pattern}|//[^\n]*|/\*.*?\*/", re.MULTILINE | re.DOTALL)
_KERNEL = re.compile(r"\bkernel\s+void\s+(\w+)\s*\(")
# An attribute such as [[thread_position_in_grid]] or [[buffer(2)]].
_ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\(\s*(\w+)\s*\))?\s*\]\]")
_QUALIFIER = re.compile(r"\b(?:const|device|constant|threadgroup|thread)\b|[*&]")
# The word "threadgroup" where it declares a variable or an array, rather than a pointer.
_THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\b(?=[\w\s:<>,]*[\[;])")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter: either a buffer, which the host passes, or a built-in input.

    Attributes:
        name: The parameter's name.
        declared: Its whole type as written, such as ``device const float*``.
        builtin: The attribute of a built-in input, such as ``thread_position_in_grid``, or None for a buffer.
        index: The number of a buffer, or None for a built-in input.
    """

    name: str
    declared: str
    builtin: str | None
    index: int | None

    @cached_property
    def element(self) -> str:
        """The type without qualifiers, such as ``float``."""
        return _QUALIFIER.sub("", self.declared).strip()

    @cached_property
    def by_reference(self) -> bool:
        """Whether it is a reference, which is how a kernel takes a scalar."""
        return "&" in self.declared

    @cached_property
    def writable(self) -> bool:
        """Whether the kernel may write through it."""
        pointee = re.split(r"[*&]", self.declared)[0]
        return not re.search(r"\bconst(?:ant)?\b", pointee)


@dataclass(frozen=True)
class Signature:
    """A kernel's declaration.

    Attributes:
        name: The kernel's name.
        parameters: Its parameters, in order.
        body: The characters of the source that hold its body.
    """

    name: str
    parameters: tuple[Parameter, ...]
    body: slice

    @property
    def buffers(self) -> list[Parameter]:
        """The parameters that the host passes."""
        return [parameter for parameter in self.parameters if parameter.builtin is None]


def without_comments(source: str) -> str:
    """Return ``source`` with spaces in place of its comments and ``#line`` directives, so that nothing moves."""
    return _NOT_CODE.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), source)


def as_ascii(source: str) -> str:
    """Return source that means the same, line for line, and that is all ASCII, which is how torch reads it.

    A character such as ``×`` becomes its universal character name, which C++ takes in names and strings as well.
    """

    def spell(match: re.Match[str]) -> str:
        code = ord(match[0])
        # A zero would end torch's C string, and a lone surrogate, as from a file's name, has no such name.
        if match[0].isspace() or code < 0xA0 or 0xD800 <= code <= 0xDFFF:
            return " "
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return re.sub(r"[^\x01-\x7f]", spell, source)


def _origins(source: str) -> Iterator[tuple[str, int]]:
    """Yield the file and the line in it from which each line of the source came, by the ``#line`` directives."""
    file, line = SOURCE_NAME, 1
    for text in source.split("\n"):
        yield file, line
        directive = _LINE_DIRECTIVE.match(text)
        file, line = (directive[2] or file, int(directive[1])) if directive else (file, line + 1)


def with_file_names(message: str, source: str) -> str:
    """Rewrite the places in an error message so that they name the files from which ``source`` was joined.

    Apple's compiler follows the ``#line`` directives itself. The other runtimes number the lines of the whole source,
    since the simulator tells barriers apart by their line, and then pass their messages through this.

    Args:
        message: Text that holds places such as ``source.metal:12`` or ``source.metal(12)``.
        source: The Metal source to which they refer.
    """
    places = {number: f"{file}:{line}" for number, (file, line) in enumerate(_origins(source), 1)}

    def rewrite(place: re.Match[str]) -> str:
        return places.get(int(place[1] or place[2]), place[0])

    return re.sub(rf"{re.escape(SOURCE_NAME)}(?::(\d+)|\((\d+)\))", rewrite, message)


def with_source_lines(message: str, source: str) -> str:
    """Return a compiler's message, followed by the first lines of ``source`` that it names, those of errors first."""
    lines = {
        f"{file}:{line}": text.strip()
        for (file, line), text in zip(_origins(source), source.split("\n"), strict=True)
        if not _LINE_DIRECTIVE.match(text)
    }
    files = "|".join({re.escape(place.rpartition(":")[0]) for place in lines})
    remarks = sorted(message.replace(_APPLE_SOURCE_NAME, SOURCE_NAME).split("\n"), key=lambda text: "error" not in text)
    named = dict.fromkeys(re.findall(rf"(?:{files}):\d+", "\n".join(remarks)))
    quoted = [f"{place} | {lines[place]}" for place in named if place in lines]
    return "\n".join([message.rstrip(), *quoted[:_MAX_QUOTED_LINES]])


def place_of_kernel(name: str, source: str) -> str:
    """Return the file and the line at which a kernel is declared, as in ``images/conv2d.metal:61``."""
    text = without_comments(source)
    start = next((match.start() for match in _KERNEL.finditer(text) if match[1] == name), 0)
    file, line = list(_origins(source))[text.count("\n", 0, start)]
    return f"{file}:{line}"


def _closing_bracket(text: str, start: int, brackets: str) -> int:
    """Return the position of the bracket that closes the one at ``start``. ``brackets`` is "()" or "{}"."""
    opening, closing = brackets[0], brackets[1]
    depth = 0
    for position in range(start, len(text)):
        depth += (text[position] == opening) - (text[position] == closing)
        if depth == 0:
            return position
    raise SyntaxError(f"A '{opening}' in the Metal source is never closed.")


def _parse_parameters(text: str) -> tuple[Parameter, ...]:
    parameters, next_index = [], 0
    for item in filter(str.strip, text.split(",")):
        words = _ATTRIBUTE.sub("", item).split()
        declaration = re.fullmatch(r"(.*[\s*&])(\w+)", " ".join(words))
        if declaration is None:
            raise SyntaxError(f"Cannot read the kernel parameter '{item.strip()}'.")
        declared, name = declaration[1].strip(), declaration[2]
        attribute = _ATTRIBUTE.search(item)
        if attribute and attribute[1] != "buffer":
            parameters.append(Parameter(name, declared, attribute[1], None))
        else:
            index = int(attribute[2]) if attribute else next_index
            parameters.append(Parameter(name, declared, None, index))
            next_index = index + 1
    return tuple(parameters)


def signatures(source: str) -> dict[str, Signature]:
    """Return the signature of each kernel in Metal ``source``, by name.

    Raises:
        SyntaxError: If a bracket is never closed, or a parameter cannot be read.
    """
    text, found = without_comments(source), {}
    for match in _KERNEL.finditer(text):
        parameters_end = _closing_bracket(text, match.end() - 1, "()")
        body_start = parameters_end + text[parameters_end:].find("{")
        body = slice(body_start, _closing_bracket(text, body_start, "{}"))
        found[match[1]] = Signature(match[1], _parse_parameters(text[match.end() : parameters_end]), body)
    return found


def to_cpp(source: str, storage: Callable[[str], str], spaces: Mapping[str, str] | None = None) -> str:
    """Rewrite Metal source, line for line, as C++ in which each kernel is an ordinary function.

    Args:
        source: The Metal source.
        storage: Takes a kernel's name, and returns the C++ specifier for that kernel's threadgroup variables.
        spaces: The C++ qualifier for each of Metal's address spaces. Those that it lacks are dropped.

    Returns:
        The C++ text. It starts with a directive that makes the compiler call it ``SOURCE_NAME``.
    """
    text = without_comments(source)
    # The last kernel comes first, so that the positions of the others stay valid.
    for kernel in reversed(signatures(source).values()):
        body = _THREADGROUP_VARIABLE.sub(f"{storage(kernel.name)} threadgroup", text[kernel.body])
        text = text[: kernel.body.start] + body + text[kernel.body.stop :]
    text = re.sub(r"#\s*pragma\s+(?:METAL|clang)\b.*|#\s*include\s*<metal_stdlib>", "", _ATTRIBUTE.sub("", text))
    text = re.sub(r"\bkernel(?=\s+void\b)", "static", text)
    text = re.sub(r"\b(?:const +)?constant\b(?: +const\b)?", "const constant", text)
    # Metal has no double, so its literals are float with or without the suffix.
    text = re.sub(FLOAT_WITHOUT_SUFFIX, r"\g<0>f", text)
    text = re.sub(r"\b(?:device|constant|threadgroup|thread)\b", lambda word: (spaces or {}).get(word[0], ""), text)
    return f'\n#line 1 "{SOURCE_NAME}"\n{text}\n#line 1 "generated code"\n'


def entry_call(kernel: Signature, buffer: Callable[[Parameter], str]) -> str:
    """Return a C++ statement that calls a kernel, with the backend's values for its built-in inputs.

    Args:
        kernel: The kernel to call.
        buffer: Returns the C++ expression to pass for a buffer.
    """
    arguments = (
        f"metal_backend::narrow<{parameter.element}>::from(metal_backend::{parameter.builtin}())"
        if parameter.builtin
        else buffer(parameter)
        for parameter in kernel.parameters
    )
    return f"{kernel.name}({', '.join(arguments)});"
