"""No type is defined twice among the libraries of one binary.

The linker would keep one of the two types' inline functions, silently, and call it on both.
"""

import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ("base", "tracer", "prefetch")

# Formatted code indents everything but what is at namespace scope.
OPENING = re.compile(r"namespace ?([\w:]*) \{$")
DEFINITION = re.compile(
    r"(?:class|struct|union|enum(?: class)?) (?:\[\[.*?\]\] |alignas\(.*?\) |ABSL_\w+ )*"
    r"(\w+(?:::\w+)*)(?: final)?(?: \{| :|$)"
)


def types_in(source):
    """The qualified names of the types that the text defines outside unnamed namespaces."""
    namespaces = []
    for line in source.splitlines():
        if opening := OPENING.match(line):
            namespaces.append(opening[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (definition := DEFINITION.match(line)) and all(namespaces):
            yield "::".join([*namespaces, definition[1]])


def test_definitions_are_told_from_everything_else():
    source = """
namespace a::b {
class Declared;
class ABSL_LOCKABLE Plain {
  struct Nested {};
};
namespace {
struct Private {};
}  // namespace
struct Plain::Late final : Base {};
template <>
struct Special<int> {};
enum class Choice : char { kOne };
}  // namespace a::b
struct Global {};
"""
    assert list(types_in(source)) == ["a::b::Plain", "a::b::Plain::Late", "a::b::Choice", "Global"]


@pytest.mark.parametrize("top", ["tools", "shim"])
def test_no_type_is_defined_twice(top):
    homes = defaultdict(set)
    for folder in (*SHARED, top):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".h", ".cpp"):
                for name in types_in(path.read_text()):
                    homes[name].add(str(path.relative_to(ROOT)))
    assert homes["forefetch::tracer::Launch"] == {"tracer/events/events.h"}
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
